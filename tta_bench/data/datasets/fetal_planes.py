from functools import partial

from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.readers import fetal_planes

_PUBLISHED_COUNTS = {
    "Voluson E6": (366, 2064, 623, 1324),
    "Aloka": (212, 640, 294, 291),
    "Voluson S10": (98, 261, 74, 74),
}


@datasets.register("fetal-planes")
def create_fetal_planes(request: Request) -> Dataset:
    """The four fetal planes of FETAL_PLANES_DB, from a Voluson E6 to an Aloka and a Voluson S10."""
    sites = {
        machine: SiteReader(
            partial(fetal_planes.read_fetal_samples, request, machine), fetal_planes.DOWNLOAD_INFO, counts
        )
        for machine, counts in _PUBLISHED_COUNTS.items()
    }
    return Dataset(sites, source=["Voluson E6"], classes=fetal_planes.FETAL_CLASSES, training=fetal_planes.TRAINING)

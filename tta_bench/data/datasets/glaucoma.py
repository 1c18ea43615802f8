from functools import partial

from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.readers import smdg

_PUBLISHED_COUNTS = {
    "EyePACS": (0, 3269),
    "OIA-ODIR": (4151, 291),
    "ORIGA": (482, 168),
    "BEH": (463, 171),
    "FIVES": (250, 150),
    "sjchoi86": (300, 101),
    "REFUGE1": (720, 80),
    "PAPILA": (170, 47),
}


@datasets.register("glaucoma")
def create_glaucoma(request: Request) -> Dataset:
    """Glaucoma, from two of SMDG-19's subsets to six others (the paper's Table 4)."""
    sites = {
        name: SiteReader(partial(smdg.read_samples, request, name), smdg.DOWNLOAD_INFO, counts)
        for name, counts in _PUBLISHED_COUNTS.items()
    }
    return Dataset(sites, source=smdg.SOURCE, classes=smdg.CLASSES, preprocess="fundus")

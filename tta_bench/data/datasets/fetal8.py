from functools import partial

from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.readers import fetal_planes
from tta_bench.data.sites import Sample

_PUBLISHED_COUNTS = {
    "Aloka": (212, 294, 291, 610, 3067, 134, 360, 112),
    "Voluson E6": (366, 623, 1324, 897, 588, 492, 1072, 408),
}


@datasets.register("fetal8")
def create_fetal8(request: Request) -> Dataset:
    """Eight fetal ultrasound planes, from an Aloka machine to a Voluson E6."""
    return _create_dataset(request, "Aloka")


@datasets.register("fetal8-reverse")
def create_fetal8_reverse(request: Request) -> Dataset:
    """As `fetal8`, from the Voluson E6 to the Aloka."""
    return _create_dataset(request, "Voluson E6")


def _create_dataset(request: Request, source_machine: str) -> Dataset:
    """One patient was scanned on both machines. The paper's protocol keeps that patient in the target."""
    is_corrected = request.protocol_spec.corrects_datasets

    def read_samples(machine: str) -> list[Sample]:
        samples = fetal_planes.read_samples(request, machine)
        if machine == source_machine or not is_corrected:
            return samples
        source_patients = {sample.patient for sample in fetal_planes.read_samples(request, source_machine)}
        return [sample for sample in samples if sample.patient not in source_patients]

    sites = {
        machine: SiteReader(partial(read_samples, machine), fetal_planes.DOWNLOAD_INFO, counts)
        for machine, counts in _PUBLISHED_COUNTS.items()
    }
    return Dataset(
        sites,
        source=[source_machine],
        classes=fetal_planes.CLASSES,
        training=fetal_planes.TRAINING,
        patient_ids="global" if is_corrected else "local",
    )

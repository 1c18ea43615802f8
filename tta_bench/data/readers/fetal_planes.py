from collections.abc import Callable

from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "zenodo.org/records/3904280: FETAL_PLANES_ZENODO.zip (2.1 GB)",
    "CC BY 4.0. Cite Burgos-Artizzu et al., Scientific Reports 10:10200, 2020",
    "FETAL_PLANES_DB_data.csv, Images/Patient00001_Plane1_1_of_15.png",
)
CLASSES = (
    *("Fetal abdomen", "Fetal femur", "Fetal thorax", "Maternal cervix", "Other"),
    *("Trans-cerebellum", "Trans-thalamic", "Trans-ventricular"),
)
FETAL_CLASSES = ("Fetal abdomen", "Fetal brain", "Fetal femur", "Fetal thorax")
TRAINING = {"rotation": 30.0, "least_area": 1.0}


def read_samples(request: Request, machine: str) -> list[Sample]:
    """Return a machine's images of `CLASSES`, in which the brain is divided into its three standard planes."""

    def get_label(plane: str, brain_plane: str) -> str | None:
        if plane != "Fetal brain":
            return plane
        return None if brain_plane == "Other" else brain_plane

    return _read_samples(request, machine, get_label)


def read_fetal_samples(request: Request, machine: str) -> list[Sample]:
    """Return a machine's images of `FETAL_CLASSES`."""
    return _read_samples(request, machine, lambda plane, _: None if plane in {"Maternal cervix", "Other"} else plane)


def _read_samples(request: Request, machine: str, get_label: Callable[[str, str], str | None]) -> list[Sample]:
    """`get_label` maps the columns Plane and Brain_plane to a class, or to None for an image that is not used."""
    columns = ["Image_name", "Patient_num", "Plane", "Brain_plane", "US_Machine"]
    label_path, rows = read_label_table(request.file_index, "FETAL_PLANES_DB_data.csv", columns)
    samples = (
        Sample(f"Images/{cells['Image_name']}.png", label, cells["Patient_num"])
        for _, cells in rows
        if cells["US_Machine"] == machine and (label := get_label(cells["Plane"], cells["Brain_plane"])) is not None
    )
    return resolve_sample_paths(request.file_index, label_path, samples)

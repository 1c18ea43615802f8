from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.labels import normalize_label
from tta_bench.data.readers.file_index import FileIndex, casefold_name, resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "images from adcis.net/en/third-party/messidor2 (a form), grades from "
    "kaggle.com/datasets/google-brain/messidor2-dr-grades",
    "research and education only, no redistribution. Credit the LaTIM laboratory and the Messidor program partners; "
    "cite Decencière et al. 2014, Abràmoff et al. 2013 and Krause et al. 2018",
    "messidor_data.csv, IMAGES/IM004832.JPG and, to know the patients, messidor-2.csv",
)


def read_samples(request: Request) -> list[Sample]:
    columns = ["image_id", "adjudicated_dr_grade", "adjudicated_gradable"]
    label_path, rows = read_label_table(request.file_index, "messidor_data.csv", columns)
    patients = _read_patient_ids(request.file_index)
    samples = (
        Sample(
            f"IMAGES/{cells['image_id']}",
            cells["adjudicated_dr_grade"],
            patients.get(casefold_name(cells["image_id"]), ""),
        )
        for _, cells in rows
        if normalize_label(cells["adjudicated_gradable"]) == "1"
    )
    return resolve_sample_paths(request.file_index, label_path, samples)


def _read_patient_ids(file_index: FileIndex) -> dict[str, str]:
    """Return the patient of each file name, from the list of eye pairs. A name's leading digits are a date."""
    if not file_index.find_all("messidor-2.csv"):
        return {}
    _, pairs = read_label_table(file_index, "messidor-2.csv", ["left", "right"])
    return {casefold_name(name): f"Messidor-2 {line_number}" for line_number, eyes in pairs for name in eyes.values()}

"""HAM10000, whose `dataset` column names the clinic and the device of each image."""

from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import check_known_value, read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "Harvard Dataverse, doi:10.7910/DVN/DBW86T: HAM10000_metadata and both HAM10000_images_part files. A copy of the "
    "table without the column `dataset` cannot be used",
    "CC BY-NC 4.0. Cite Tschandl et al., Scientific Data 5:180161, 2018",
    "HAM10000_metadata.csv (or .tab, or no extension), ISIC_0024306.jpg in any directory",
)
CLASSES = ("bkl", "nv", "mel")
"""The diagnoses of which every site has at least ten images."""
PUBLISHED_COUNTS = {
    "vidir_modern": (475, 1832, 680),
    "rosendahl": (490, 803, 342),
    "vidir_molemax": (124, 3720, 24),
    "vienna_dias": (10, 350, 67),
}
_OTHER_DIAGNOSES = ("akiec", "bcc", "df", "vasc")
_TABLE_NAMES = ("HAM10000_metadata.csv", "HAM10000_metadata.tab", "HAM10000_metadata")


def read_samples(request: Request, site: str) -> list[Sample]:
    """Return one site's images of `CLASSES`. The table has no patient ids, so a lesion counts as a patient."""
    file_index = request.file_index
    table_name = next(filter(file_index.find_all, _TABLE_NAMES), _TABLE_NAMES[0])
    label_path, rows = read_label_table(file_index, table_name, ["lesion_id", "image_id", "dx", "dataset"])
    samples = []
    for line_number, cells in rows:
        check_known_value(label_path, line_number, "dx", cells["dx"], CLASSES + _OTHER_DIAGNOSES)
        check_known_value(label_path, line_number, "dataset", cells["dataset"], list(PUBLISHED_COUNTS))
        if cells["dataset"] == site and cells["dx"] in CLASSES:
            samples.append(Sample(f"{cells['image_id']}.jpg", cells["dx"], cells["lesion_id"]))
    return resolve_sample_paths(file_index, label_path, samples)

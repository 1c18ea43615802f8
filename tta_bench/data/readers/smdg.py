import re

from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.labels import normalize_label
from tta_bench.data.readers.file_index import MissingSiteError, resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.readers.published_splits import attach_published_splits
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "SMDG-19, kaggle.com/datasets/deathtrooper/multichannel-glaucoma-benchmark-dataset. For the paper's own splits, "
    "add Glaucoma_splits.csv from github.com/Casperqian/FunOTTA",
    "each of its sources has terms of its own. Cite Kiefer et al. 2023, and the sources",
    "metadata - standardized.csv, full-fundus/full-fundus/ORIGA-1.png",
)
CLASSES = ("non-glaucoma", "glaucoma")
SOURCE = ("EyePACS", "OIA-ODIR")
SUBSETS = {
    "EyePACS": "EyePACS-Glaucoma",
    "OIA-ODIR": "OIA-ODIR-.+",
    "ORIGA": "ORIGA",
    "BEH": "BEH",
    "FIVES": "FIVES",
    "sjchoi86": "sjchoi86-HRF",
    "REFUGE1": "REFUGE1-(train|val)",
    "PAPILA": "PAPILA",
}
_TYPES = {"0": CLASSES[0], "1": CLASSES[1]}  # suspects, -1, are excluded


def read_samples(request: Request, site: str) -> list[Sample]:
    columns = ["names", "types", "type_expanded", "original_name", "patient_id"]
    label_path, rows = read_label_table(request.file_index, "metadata - standardized.csv", columns)
    name_pattern = re.compile(rf"{SUBSETS[site]}-\d+")
    site_rows = [
        cells
        for _, cells in rows
        if name_pattern.fullmatch(cells["names"]) and normalize_label(cells["types"]) in _TYPES
    ]
    if not site_rows:
        raise MissingSiteError(f"{label_path} has no rows of {site}; an old release of SMDG lacks FIVES")
    is_corrected = request.protocol_spec.corrects_datasets
    if site == "PAPILA" and not is_corrected:
        # A patient's eyes share one original name, and the paper kept one of them.
        site_rows = list({(cells["types"], cells["original_name"]): cells for cells in site_rows}.values())

    def make_sample(cells: dict[str, str]) -> Sample:
        is_mislabeled = site == "FIVES" and cells["type_expanded"] == "Unknown Glaucoma"
        label = CLASSES[1] if is_mislabeled and is_corrected else _TYPES[normalize_label(cells["types"])]
        patient = {
            "PAPILA": normalize_label(cells["patient_id"]),
            "OIA-ODIR": cells["original_name"].partition("_")[0],
        }.get(site)
        return Sample(f"full-fundus/{cells['names']}.png", label, f"{site} {patient}" if patient else "")

    samples = resolve_sample_paths(request.file_index, label_path, map(make_sample, site_rows))
    if request.protocol_spec.uses_published_splits and site in SOURCE:
        return attach_published_splits(
            request.file_index, "Glaucoma_splits.csv", samples, [cells["original_name"] for cells in site_rows]
        )
    return samples

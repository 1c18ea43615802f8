from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "IEEE DataPort, doi:10.21227/H25W98 (a free account): B. Disease Grading.zip",
    "CC BY 4.0. Cite Porwal et al., Data 3(3):25, 2018",
    "B. Disease Grading/1. Original Images/a. Training Set/IDRiD_001.jpg and b. Testing Set/, with the two label "
    "files in B. Disease Grading/2. Groundtruths/",
)


def read_samples(request: Request) -> list[Sample]:
    samples = []
    for letter, split in (("a", "Training"), ("b", "Testing")):
        name = f"{letter}. IDRiD_Disease Grading_{split} Labels.csv"
        label_path, rows = read_label_table(request.file_index, name, ["Image name", "Retinopathy grade"])
        # Both splits number their files from 001, and the localization download has directories of the same names.
        directory = f"{label_path.parent.parent.name}/1. Original Images/{letter}. {split} Set"
        split_samples = (
            Sample(f"{directory}/{cells['Image name']}.jpg", cells["Retinopathy grade"]) for _, cells in rows
        )
        samples += resolve_sample_paths(request.file_index, label_path, split_samples)
    return samples

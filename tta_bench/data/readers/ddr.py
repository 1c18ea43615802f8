from tta_bench.core.errors import InputError
from tta_bench.core.file_io import read_text
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import find_unique_file, resolve_sample_paths
from tta_bench.data.readers.label_table import MAX_TABLE_SIZE_MB
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "the links at github.com/nkicsl/DDR-dataset; join the ten parts before unzipping",
    "see that page (reported as CC BY-NC-SA 4.0). Cite Li et al., Information Sciences 501:511-522, 2019",
    "DR_grading/{train,valid,test}.txt, DR_grading/train/007-0004-000.jpg",
)
_UNGRADABLE = "5"


def read_samples(request: Request) -> list[Sample]:
    samples = []
    for split in ("train", "valid", "test"):
        label_path = find_unique_file(request.file_index, f"DR_grading/{split}.txt")
        split_samples = []
        for line_number, line in enumerate(read_text(label_path, MAX_TABLE_SIZE_MB).splitlines(), start=1):
            if len(fields := line.split()) not in {0, 2}:
                raise InputError(f"{label_path}, line {line_number}: expected an image's name and its grade")
            if fields and fields[1] != _UNGRADABLE:
                split_samples.append(Sample(f"DR_grading/{split}/{fields[0]}", fields[1]))
        samples += resolve_sample_paths(request.file_index, label_path, split_samples)
    return samples

from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "kaggle.com/competitions/aptos2019-blindness-detection (an account)",
    "non-commercial use, no redistribution. Credit the Asia Pacific Tele-Ophthalmology Society, Kaggle 2019",
    "train.csv, train_images/000c1434d8d7.png",
)


def read_samples(request: Request) -> list[Sample]:
    label_path, rows = read_label_table(request.file_index, "train.csv", ["id_code", "diagnosis"])
    return resolve_sample_paths(
        request.file_index,
        label_path,
        (Sample(f"train_images/{cells['id_code']}.png", cells["diagnosis"]) for _, cells in rows),
    )

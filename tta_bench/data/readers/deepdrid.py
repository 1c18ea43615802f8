from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "github.com/deepdrdoc/DeepDRiD (about 1.4 GB)",
    "CC BY-SA 4.0. Cite Liu et al., Patterns, 2022, doi:10.1016/j.patter.2022.100512",
    "regular-fundus-training/regular-fundus-training.csv, regular-fundus-training/Images/1/1_l1.jpg",
)


def read_samples(request: Request) -> list[Sample]:
    """Return the training set, labeled with each eye's own grade."""
    columns = ["patient_id", "image_id", "left_eye_DR_Level", "right_eye_DR_Level"]
    label_path, rows = read_label_table(request.file_index, "regular-fundus-training.csv", columns)
    samples = (
        Sample(
            f"regular-fundus-training/Images/{cells['patient_id']}/{cells['image_id']}.jpg",
            # Exactly one is filled. For eleven images, it is not the side in the file name.
            cells["left_eye_DR_Level"] or cells["right_eye_DR_Level"],
            f"DeepDRiD {cells['patient_id']}",
        )
        for _, cells in rows
    )
    return resolve_sample_paths(request.file_index, label_path, samples)

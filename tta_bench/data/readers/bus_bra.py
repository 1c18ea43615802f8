"""BUS-BRA: breast ultrasound from four scanners, with up to two views of each case."""

from tta_bench.core.errors import InputError
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.labels import normalize_label
from tta_bench.data.readers.file_index import resolve_sample_paths
from tta_bench.data.readers.label_table import check_known_value, read_label_table
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "zenodo.org/records/8231412: BUSBRA.zip",
    "see its LICENSE.txt, which requires a citation of Gómez-Flores et al., Medical Physics 51(4):3110-3123, 2024",
    "bus_data.csv, Images/bus_0001-l.png",
)
_DEVICES = ("GE Logiq 5", "GE Logiq 7", "Toshiba Aplio 300", "U-Systems")


def read_samples(request: Request, device: str) -> list[Sample]:
    """Return the images of the scanner `device`, which is the `Device` column without its frequency range."""
    label_path, rows = read_label_table(request.file_index, "bus_data.csv", ["ID", "Case", "Pathology", "Device"])
    samples = []
    for line_number, cells in rows:
        row_device = cells["Device"].partition("@")[0].strip()
        check_known_value(label_path, line_number, "Device", row_device, _DEVICES)
        if not (case := normalize_label(cells["Case"])).isdecimal():
            raise InputError(f"{label_path}, line {line_number}: Case is {cells['Case']!r}; expected a whole number")
        if row_device == device:
            samples.append(Sample(f"Images/{cells['ID']}.png", cells["Pathology"], f"BUS-BRA {case}"))
    return resolve_sample_paths(request.file_index, label_path, samples)

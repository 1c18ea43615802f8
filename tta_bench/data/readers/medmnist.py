"""MedMNIST's `.npz` files, which hold `<split>_images` and `<split>_labels` for `train`, `val` and `test`."""

import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import open_atomic
from tta_bench.data.array_items import open_image_array
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.download import RemoteFile
from tta_bench.data.readers.arrays import list_array_samples, read_label_array
from tta_bench.data.readers.file_index import find_unique_file
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "zenodo.org/records/10519652. With `download: true` under `dataset`, `tta-bench sweep` gets a 28-pixel file",
    "CC BY 4.0, and CC BY-NC 4.0 for DermaMNIST. Cite Yang et al., Scientific Data 10:41, 2023, and the source",
    "bloodmnist.npz, or bloodmnist_64.npz for `options: {size: 64}`",
)
_MD5_CHECKSUMS = {  # from medmnist/info.py of MedMNIST 3.0.2, as is the address
    "bloodmnist.npz": "7053d0359d879ad8a5505303e11de1dc",
    "breastmnist.npz": "750601b1f35ba3300ea97c75c52ff8f6",
    "dermamnist.npz": "0744692d530f8e62ec473284d019b0c7",
    "octmnist.npz": "c68d92d5b585d8d81f7112f81e2d0842",
    "organamnist.npz": "68e3f8846a6bd62f0c9bf841c0d9eacc",
    "organcmnist.npz": "b9ceb9546e10131b32923c5bbeaea2b1",
    "organsmnist.npz": "9ab87b696fb54e2a387ebe992d6ed5f1",
    "pathmnist.npz": "a8b06965200029087d5bd730944a56c1",
    "pneumoniamnist.npz": "28209eda62fecd6e6a2d98b1501bb15f",
    "retinamnist.npz": "bd4c0672f1bba3e3a89f0e4e876791e4",
    "tissuemnist.npz": "ebe78ee8b05294063de985d821c1c34b",
}
REMOTE_FILES = {
    name: RemoteFile(name, f"https://zenodo.org/records/10519652/files/{name}?download=1", md5)
    for name, md5 in _MD5_CHECKSUMS.items()
}


def read_samples(request: Request, file_name: str, split: str, class_names: Sequence[str]) -> list[Sample]:
    """Return one split of a file. `class_names` has the name of each label value."""
    archive_path = find_unique_file(request.file_index, file_name)
    images_path, labels_path = (
        _extract_array(archive_path, f"{split}_{kind}", request.cache_directory) for kind in ("images", "labels")
    )
    image_count = len(open_image_array(images_path, f"{archive_path}: {split}_images"))
    labels = read_label_array(labels_path, image_count, len(class_names), f"{archive_path}: {split}_labels")
    return list_array_samples(images_path, range(image_count), labels, class_names)


def _extract_array(archive_path: Path, key: str, cache_directory: Path) -> Path:
    """Copy one array out of an archive in chunks, because a compressed array cannot be memory-mapped."""
    try:
        with ZipFile(archive_path) as archive:
            member = archive.getinfo(f"{key}.npy")
            path = cache_directory / f"{archive_path.stem}-{key}-{member.CRC:08x}-{member.file_size}.npy"
            if not path.exists():
                with archive.open(member) as source, open_atomic(path) as destination:
                    shutil.copyfileobj(source, destination)
    except KeyError:
        raise InputError(f"{archive_path} has no array {key!r}") from None
    except (BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive_path} is not a readable .npz file: {error}") from None
    return path

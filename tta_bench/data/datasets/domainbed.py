"""PACS, VLCS and OfficeHome in DomainBed's layout, <dataset directory>/<domain>/<class>/<image>."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tta_bench.data.datasets import Dataset, DownloadInfo, Request, SiteReader, datasets
from tta_bench.data.readers.file_index import MissingSiteError, find_directory, list_directory
from tta_bench.data.readers.image_folder import discover_directory_sites, read_named_directory

_TRAINING = {"rotation": 0.0}
_PACS_INFO = DownloadInfo(
    "domainbed/scripts/download.py of github.com/facebookresearch/DomainBed",
    "those of its authors. Cite Li et al., ICCV 2017",
    "PACS/art_painting/dog/pic_001.jpg",
)
_PACS_COUNTS = {
    "art_painting": (379, 255, 285, 184, 201, 295, 449),
    "cartoon": (389, 457, 346, 135, 324, 288, 405),
    "photo": (189, 202, 182, 186, 199, 280, 432),
    "sketch": (772, 740, 753, 608, 816, 80, 160),
}


@datasets.register("pacs")
def create_pacs(request: Request) -> Dataset:
    """Seven objects in four styles, from DomainBed's directory PACS."""
    try:
        dataset = _create_dataset(find_directory(request.root, "PACS"))
    except MissingSiteError:  # reading a site reports it, with the download's address
        readers = {name: partial(read_named_directory, request.root, f"PACS/{name}") for name in _PACS_COUNTS}
        dataset = Dataset({name: SiteReader(read) for name, read in readers.items()}, training=_TRAINING)
    sites = {
        name: replace(reader, download_info=_PACS_INFO, published_counts=_PACS_COUNTS.get(name, ()))
        for name, reader in dataset.sites.items()
    }
    return replace(dataset, sites=sites)


@datasets.register("vlcs")
def create_vlcs(request: Request) -> Dataset:
    """Five objects in four photograph collections, from DomainBed's directory VLCS."""
    return _create_dataset(find_directory(request.root, "VLCS"))


@datasets.register("office-home")
def create_office_home(request: Request) -> Dataset:
    """65 objects in four styles, from DomainBed's directory office_home."""
    return _create_dataset(find_directory(request.root, "office_home"))


def _create_dataset(directory: Path) -> Dataset:
    """The classes are in the order of torchvision's ImageFolder, which is the output order of DomainBed's models."""
    domain_entries = [entry for entry in list_directory(directory) if entry.is_dir()]
    classes = {entry.name for domain in domain_entries for entry in list_directory(domain.path) if entry.is_dir()}
    return Dataset(discover_directory_sites(directory), classes=sorted(classes), training=_TRAINING, graded=False)

from functools import partial

from tta_bench.data.datasets import Dataset, DownloadInfo, Request, SiteReader, datasets
from tta_bench.data.readers import papila
from tta_bench.data.readers.image_folder import read_named_directory
from tta_bench.data.readers.smdg import CLASSES

_DIRECTORY_SITES = {  # name: published counts, publication
    "G1020": ((724, 296), "Bajwa et al., IJCNN 2020"),
    "ORIGA": ((482, 168), "Zhang et al., EMBC 2010"),
}


@datasets.register("glaucoma-sites")
def create_glaucoma_sites(request: Request) -> Dataset:
    """Glaucoma in fundus photographs as their makers framed them, from G1020 to ORIGA and PAPILA."""
    sites = {}
    for name, (counts, publication) in _DIRECTORY_SITES.items():
        directory = f"glaucoma-sites/{name}"
        download_info = DownloadInfo(
            f"from the authors of {publication}; sort the whole photographs into class directories by its label file",
            f"research only. Cite {publication}",
            f"{directory}/{CLASSES[0]}/ and {directory}/{CLASSES[1]}/",
        )
        sites[name] = SiteReader(partial(read_named_directory, request.root, directory), download_info, counts)
    sites["PAPILA"] = SiteReader(partial(papila.read_samples, request), papila.DOWNLOAD_INFO, (333, 87))
    return Dataset(sites, source=["G1020"], classes=CLASSES, preprocess="fundus")

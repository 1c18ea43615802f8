import os
from functools import partial

from tta_bench.data.datasets import Dataset, DownloadInfo, Request, SiteReader, datasets
from tta_bench.data.readers import bus_bra
from tta_bench.data.readers.image_folder import read_named_directory
from tta_bench.data.sites import Sample

_BUS_BRA_SITES = {  # name: device, published counts. The fourth scanner has 25 images.
    "BUSBRA-Logiq5": ("GE Logiq 5", (566, 243)),
    "BUSBRA-Logiq7": ("GE Logiq 7", (617, 285)),
    "BUSBRA-Aplio300": ("Toshiba Aplio 300", (71, 68)),
}
_DIRECTORY_SITES = {  # name: published counts, publication
    "BUSI": ((437, 210), "Al-Dhabyani et al., Data in Brief 28:104863, 2020"),
    "BUSIS": ((306, 256), "Zhang et al., Healthcare 10(4):729, 2022"),
    # UDIAT is also called Dataset B. Its counts are from the benchmark of Shareef et al. (2022).
    "UDIAT": ((109, 54), "Yap et al., IEEE Journal of Biomedical and Health Informatics 22(4), 2018"),
}


@datasets.register("breast-ultrasound")
def create_breast_ultrasound(request: Request) -> Dataset:
    """Benign and malignant breast lesions, from one scanner of BUS-BRA to two others and to three other datasets."""
    sites = {
        name: SiteReader(partial(bus_bra.read_samples, request, device), bus_bra.DOWNLOAD_INFO, counts)
        for name, (device, counts) in _BUS_BRA_SITES.items()
    }
    for name, (counts, publication) in _DIRECTORY_SITES.items():
        directory = f"breast-ultrasound/{name}"
        download_info = DownloadInfo(
            f"as {publication} describes; sort the images into class directories",
            f"those of its authors. Cite {publication}",
            f"{directory}/benign/ and {directory}/malignant/",
        )
        sites[name] = SiteReader(partial(_read_lesion_images, request, directory), download_info, counts)
    # Depth is always downwards in an ultrasound image, so it is rotated only slightly.
    return Dataset(sites, source=["BUSBRA-Logiq5"], classes=["benign", "malignant"], training={"rotation": 10.0})


def _read_lesion_images(request: Request, directory: str) -> list[Sample]:
    """BUSI's class directories also hold segmentation masks, and it has a class of images without a lesion."""
    return [
        sample
        for sample in read_named_directory(request.root, directory)
        if sample.label.lower() != "normal" and "_mask" not in os.path.basename(sample.path).lower()
    ]

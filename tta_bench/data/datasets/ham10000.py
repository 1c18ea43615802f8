from functools import partial

from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.readers import ham10000


@datasets.register("ham10000")
def create_ham10000(request: Request) -> Dataset:
    """Benign keratoses, naevi and melanomas in dermoscopy, from one of HAM10000's four sites to the other three."""
    sites = {
        name: SiteReader(partial(ham10000.read_samples, request, name), ham10000.DOWNLOAD_INFO, counts)
        for name, counts in ham10000.PUBLISHED_COUNTS.items()
    }
    return Dataset(sites, source=["vidir_modern"], classes=ham10000.CLASSES, graded=False)

"""Opens the image caches that site specifications name."""

from collections.abc import Sequence

from tta_bench.data.identity import ImageSet
from tta_bench.data.images.cache import CachedSites, load_pixel_hashes, load_signatures
from tta_bench.data.images.near_duplicates import SignatureArray
from tta_bench.models.fundus_augmentation import FundusAugmentation
from tta_bench.models.transforms import ImageNormalizer
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.specs import SiteSpec, SourceModelSpec


def load_cached_sites(sites: Sequence[SiteSpec], output_directory: OutputDirectory) -> CachedSites:
    """Return the cached images of `sites`, concatenated."""
    return CachedSites([spec.site for spec in sites], [spec.get_cache_path(output_directory) for spec in sites])


def load_site_signatures(spec: SiteSpec, output_directory: OutputDirectory, thread_count: int = 1) -> SignatureArray:
    """Return a site's near-duplicate signatures, shape [image_count, SIGNATURE_BYTES]."""
    return load_signatures(spec.get_cache_path(output_directory), spec.site.paths, spec.preprocessing, thread_count)


def load_image_set(spec: SiteSpec, output_directory: OutputDirectory, thread_count: int = 1) -> ImageSet:
    """Return the hashes, signatures and patients of a site's cached images."""
    pixel_hashes = load_pixel_hashes([spec.get_cache_path(output_directory)])
    return ImageSet.from_site(spec.site, pixel_hashes, load_site_signatures(spec, output_directory, thread_count))


def load_augmentation(
    model: SourceModelSpec, sites: Sequence[SiteSpec], output_directory: OutputDirectory, normalizer: ImageNormalizer
) -> FundusAugmentation | None:
    """Return the augmentation of `sites` if the model augments before preprocessing, and otherwise None."""
    if not model.augments_first:
        return None
    pixels = load_cached_sites(model.list_unmasked_sites(sites), output_directory).pixels
    return FundusAugmentation(pixels.__getitem__, model.preprocessing, normalizer)

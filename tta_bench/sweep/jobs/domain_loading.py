"""Opens the domains and checkpoints that specifications name, as the objects of the `evaluation` package."""

from collections.abc import Sequence

import numpy as np

from tta_bench.evaluation.batch_loader import CachedDomain
from tta_bench.evaluation.source_loader import SourceLoader
from tta_bench.models.names import PLAIN_VIEW
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import JobContext
from tta_bench.sweep.jobs.source_split import load_validation_indices
from tta_bench.sweep.jobs.specs import DomainSpec, SourceModelSpec


def load_domain(domain: DomainSpec, output_directory: OutputDirectory, views: Sequence[str] = ()) -> CachedDomain:
    """Return a domain's images, with the feature caches of the plain view and of `views`."""
    target = domain.target
    indices = np.arange(len(target.images.site)) if target else load_validation_indices(domain.model, output_directory)
    return CachedDomain(
        sites=[spec.site for spec in domain.sites],
        image_paths=[spec.get_cache_path(output_directory) for spec in domain.sites],
        site_indices=indices,
        feature_paths={view: domain.get_features_path(output_directory, view) for view in (PLAIN_VIEW, *views)},
    )


def create_source_loader(model: SourceModelSpec, context: JobContext) -> SourceLoader:
    """Open a model's checkpoint, with its validation images as the examples."""
    output_directory = context.output_directory
    return SourceLoader(
        model.get_checkpoint_path(output_directory),
        context.device_config,
        lambda: load_domain(DomainSpec(model), output_directory),
    )

"""Decodes a site's images into the image cache."""

from dataclasses import dataclass
from pathlib import Path

from tta_bench.data.file_hashes import compute_file_hashes
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import Job, JobContext, ResourceClass, require_unchanged
from tta_bench.sweep.jobs.specs import SiteSpec
lazy from tta_bench.data.images.cache import build_cache


@dataclass(frozen=True, eq=False)
class PrepareJob(Job):
    stage = "prepare"

    spec: SiteSpec

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def title(self) -> str:
        return f"prepare {self.spec.site.name} ({len(self.spec.site)} images)"

    @property
    def resource_class(self) -> ResourceClass:
        return ResourceClass.CORES

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return self.spec.get_cache_path(output_directory)

    def run(self, context: JobContext) -> None:
        site, output_directory = self.spec.site, context.output_directory

        def require_unchanged_files() -> None:
            actual_hashes = compute_file_hashes(site.paths, output_directory.file_hashes_directory)
            for path, expected, actual in zip(site.paths, site.file_hashes, actual_hashes, strict=True):
                require_unchanged(path, expected.decode(), actual)

        cache_path = self.get_output_path(output_directory)
        build_cache(cache_path, site.paths, self.spec.preprocessing, context.thread_count, require_unchanged_files)

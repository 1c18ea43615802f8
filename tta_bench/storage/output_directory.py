"""Every path in an output directory. File names are hashes, except that a report has its sweep's sanitized name."""

import re
from dataclasses import dataclass
from pathlib import Path

_MAX_STEM_LENGTH = 50


@dataclass(frozen=True)
class OutputDirectory:
    """The directory that `--out` names. docs/formats.md describes its layout."""

    root: Path

    @property
    def records_directory(self) -> Path:
        return self.root / "records"

    @property
    def sweeps_directory(self) -> Path:
        return self.root / "sweeps"

    @property
    def cache_directory(self) -> Path:
        """Everything under it can be recomputed from the data."""
        return self.root / "cache"

    @property
    def file_hashes_directory(self) -> Path:
        return self.cache_directory / "fingerprints"

    @property
    def catalogs_directory(self) -> Path:
        return self.cache_directory / "algorithms"

    @property
    def identities_directory(self) -> Path:
        return self.cache_directory / "identities"

    @property
    def generated_data_directory(self) -> Path:
        return self.cache_directory / "drawn"

    @property
    def images_directory(self) -> Path:
        return self.cache_directory / "images"

    @property
    def features_directory(self) -> Path:
        return self.cache_directory / "features"

    @property
    def checks_directory(self) -> Path:
        return self.cache_directory / "checks"

    @property
    def training_directory(self) -> Path:
        return self.cache_directory / "training"

    @property
    def slurm_directory(self) -> Path:
        return self.root / "slurm"

    @property
    def checkpoints_directory(self) -> Path:
        return self.root / "checkpoints"

    @property
    def jobs_directory(self) -> Path:
        return self.root / "jobs"

    def get_record_path(self, key: str) -> Path:
        return self.records_directory / f"{key}.json"

    def get_summary_path(self, index_key: str) -> Path:
        return self.cache_directory / "summaries" / f"{index_key}.txt"

    def get_report_path(self, sweep_name: str) -> Path:
        stem = re.sub(r"\W+", "-", sweep_name)[:_MAX_STEM_LENGTH].strip("-") or "sweep"
        return self.root / "reports" / f"{stem}.html"

    def get_checkpoint_path(self, key: str) -> Path:
        return self.checkpoints_directory / f"{key}.safetensors"

    def get_validation_indices_path(self, checkpoint_key: str) -> Path:
        return self.checkpoints_directory / f".{checkpoint_key}.validation.npy"

    def get_site_path(self, key: str) -> Path:
        return self.root / "sites" / f"{key}.npz"

    def get_log_path(self, key: str) -> Path:
        return self.jobs_directory / f"{key}.log"

    def get_lock_path(self, key: str) -> Path:
        return self.jobs_directory / f"{key}.lock"

    def get_marker_path(self, key: str) -> Path:
        return self.checkpoints_directory / f".{key}.done"

    def get_failure_path(self, key: str) -> Path:
        return self.jobs_directory / f"{key}.failure"

"""The version of each computation whose output is stored.

Raise one when a change alters that output. The dependent jobs then get new keys, and `collect` reports the records of
other versions as stale. They are here, and not beside their code, so that `collect` can read them without torch.
"""

IMAGES_VERSION = 1
"""Decoding and preprocessing."""
SPLITS_VERSION = 1
"""The source's validation split, and the upper bound's folds."""
TRAINING_VERSION = 1
"""Source training, checkpoint import and the upper bound's fine-tuning."""
FEATURES_VERSION = 1
"""Frozen feature extraction, including the views."""
STREAMS_VERSION = 1
"""The order and batching of a stream."""
METRICS_VERSION = 1
"""The metrics that records store."""
REFERENCE_VERSION = 1
"""A checkpoint's summary of its source images. No record depends on it, and one of another version is ignored."""


def get_output_versions() -> dict[str, int]:
    """Return every version by the name of its computation."""
    return {
        "images": IMAGES_VERSION,
        "splits": SPLITS_VERSION,
        "training": TRAINING_VERSION,
        "features": FEATURES_VERSION,
        "streams": STREAMS_VERSION,
        "metrics": METRICS_VERSION,
    }


def list_raised_versions(*names: str) -> list[str]:
    """Return key inputs for those of the named versions that exceed 1, so that version 1 leaves a key unchanged."""
    versions = get_output_versions()
    return [f"{name}-{versions[name]}" for name in names if versions[name] != 1]

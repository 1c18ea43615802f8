"""Properties that an algorithm declares as class attributes. Each value is the text that listings show."""

from enum import Enum


class PredictionOrder(Enum):
    """Whether the output for a batch is computed before or after that batch changes the adapter's state."""

    BEFORE_UPDATE = "before its update"
    AFTER_UPDATE = "after its update"
    STATELESS = "no update"


class SourceData(Enum):
    """Whether an algorithm uses source images, or statistics computed from them."""

    NONE = "no"
    OPTIONAL = "optional"
    REQUIRED = "required"

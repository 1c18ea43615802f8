"""The schema of an entry of a sweep file's `algorithms`: fixed settings, a grid, a list or a random search."""

import math
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, NonNegativeInt, PositiveFloat, Tag, model_validator

from tta_bench.core.config import StrictModel, UniqueList
from tta_bench.core.errors import InputError

MAX_TRIAL_COUNT = 10_000
_SIGNIFICANT_DIGITS = 4

Value = str | int | float | bool | None
ValueList = Annotated[UniqueList[Value], Field(min_length=1)]
Grid = Annotated[
    Annotated[dict[str, ValueList], Tag("mapping")]
    | Annotated[list[dict[str, Value]], Field(min_length=1), Tag("list")],
    Discriminator(lambda grid: "list" if isinstance(grid, list) else "mapping"),
]


class Distribution(StrictModel):
    """The distribution of one setting in a random search. Exactly one field is set; bounds are inclusive."""

    uniform: tuple[float, float] | None = None
    loguniform: tuple[PositiveFloat, PositiveFloat] | None = None
    randint: tuple[int, int] | None = None
    choice: ValueList | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise InputError(f"give exactly one of {', '.join(type(self).model_fields)}")
        if (bounds := self.uniform or self.loguniform or self.randint) and bounds[0] >= bounds[1]:
            raise InputError(f"the lower bound {bounds[0]:g} must be below the upper bound {bounds[1]:g}")
        return self

    def compute_quantile(self, probability: float) -> Value:
        """Return the inverse of the distribution function at `probability`, which is in [0, 1).

        A real value is rounded, so that job keys do not depend on the platform's `exp` and `log`.
        """
        if self.choice:
            return self.choice[int(probability * len(self.choice))]
        if self.randint:
            return self.randint[0] + int(probability * (self.randint[1] - self.randint[0] + 1))
        low, high = map(float, self.list_extreme_values())
        value = low + probability * (high - low) if self.uniform else low * math.exp(probability * math.log(high / low))
        # A narrow interval, such as [0.999, 0.9999], needs more digits.
        digit_count = _SIGNIFICANT_DIGITS + int(math.log10(max(abs(low), abs(high), high - low) / (high - low)))
        return min(max(float(f"{value:.{digit_count}g}"), low), high)

    def list_extreme_values(self) -> list[Any]:
        """Return the bounds, or every choice."""
        return list(self.choice or self.uniform or self.loguniform or self.randint or ())


class AlgorithmConfig(StrictModel):
    """One row of the tables. docs/sweep-keys.md describes each field."""

    shorthand = "name"

    name: str
    label: str | None = None
    settings: dict[str, Value] = {}
    grid: Grid | None = None
    trials: int | None = Field(None, ge=1, le=MAX_TRIAL_COUNT)
    distributions: dict[str, Distribution] = {}
    search_seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        if bool(self.trials) != bool(self.distributions):
            raise InputError("a random search requires both `trials` and `distributions`")
        if self.trials and self.grid is not None:
            raise InputError("give `grid` or `trials`, not both")
        if self.search_seed and not self.trials:
            raise InputError("`search_seed` applies only to a random search, with `trials`")
        return self

    @property
    def row_label(self) -> str:
        return self.label or self.name

"""The `dataset.corruptions` key, and the targets that it defines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from tta_bench.core.config import StrictModel, UniqueList
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.data.images.corruptions import CORRUPTION_NAMES, SEVERITIES, CorruptionName
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.sites import Site


class Corruption(NamedTuple):
    """One corruption of the site `base_site`, at one severity from 1 to 5."""

    base_site: str
    name: CorruptionName
    severity: int

    @property
    def target_name(self) -> str:
        return f"{self.base_site} {self.name} {self.severity}"


def _check_name(name: object) -> object:
    if name not in CORRUPTION_NAMES:
        raise InputError(format_unknown_name("corruption", str(name), CORRUPTION_NAMES))
    return name


class CorruptionsConfig(StrictModel):
    """Each pair of a name and a severity is a target.

    Attributes:
        clean: Whether the uncorrupted site stays a target too.
    """

    shorthand = "names"

    names: UniqueList[Annotated[CorruptionName, BeforeValidator(_check_name)]] = Field(
        list(CORRUPTION_NAMES), min_length=1
    )
    severities: UniqueList[Annotated[int, Field(ge=min(SEVERITIES), le=max(SEVERITIES))]] = Field(
        [max(SEVERITIES)], min_length=1
    )
    clean: bool = False

    def list_corruptions(self, base_site: str) -> list[Corruption]:
        return [Corruption(base_site, name, severity) for name in self.names for severity in self.severities]


@dataclass(frozen=True, eq=False)
class ScoredTarget:
    """A column of the tables.

    Attributes:
        name: The target's name.
        site: The images that it reads. The corruptions that are generated from one site share that site.
        corruption: None for an uncorrupted target.
        is_generated: Whether preprocessing applies `corruption`. Otherwise the site's files are already corrupted.
    """

    name: str
    site: Site
    corruption: Corruption | None = None
    is_generated: bool = False

    def get_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return the sweep's `preprocessing`, with this target's corruption if it is generated."""
        if self.corruption and self.is_generated:
            return preprocessing.with_corruption(self.corruption.name, self.corruption.severity)
        return preprocessing


def list_scored_targets(
    targets: Sequence[tuple[Site, Corruption | None]], config: CorruptionsConfig | None
) -> list[ScoredTarget]:
    """Return the columns of the tables.

    Args:
        targets: Each target site, and the corruption that its files have, if any.
        config: The corruptions to generate from each site whose files have none.
    """
    scored_targets = []
    for site, published_corruption in targets:
        if published_corruption or config is None or config.clean:
            scored_targets.append(ScoredTarget(site.name, site, published_corruption))
        if config and not published_corruption:
            scored_targets += [
                ScoredTarget(corruption.target_name, site, corruption, is_generated=True)
                for corruption in config.list_corruptions(site.name)
            ]
    return scored_targets

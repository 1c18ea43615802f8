"""The leaderboard's tasks and studies, and the names of their sweeps."""

from dataclasses import dataclass
from pathlib import Path

from tta_bench.resources import list_shipped_sweeps


@dataclass(frozen=True)
class Task:
    """One dataset of the leaderboard.

    Attributes:
        name: The value of `--task`.
        title: The name in tables.
        dataset: The registered dataset, which defines the source, the targets and the augmentation.
        is_medical: False for the outside check, which runs under leave-one-domain-out and is in no mean.
    """

    name: str
    title: str
    dataset: str
    is_medical: bool = True

    @property
    def overrides(self) -> list[str]:
        """The assignments that make a study's sweep file run this task."""
        return [f"dataset.name={self.dataset}", *([] if self.is_medical else ["dataset.scheme=leave-one-domain-out"])]


@dataclass(frozen=True)
class Study:
    """A shipped sweep that runs on each task. `name` is the value of `--study`."""

    name: str
    sweep_name: str

    @property
    def sweep_path(self) -> Path:
        return list_shipped_sweeps()[self.sweep_name]

    def get_sweep_prefix(self, task: Task) -> str:
        """Return the start of the name of each of this study's sweeps on `task`."""
        return f"{self.sweep_name}-{task.name}-"


TASKS = {
    task.name: task
    for task in (
        Task("dr", "Diabetic retinopathy", "dr"),
        Task("glaucoma", "Glaucoma", "glaucoma-sites"),
        Task("skin", "Skin lesions", "ham10000"),
        Task("breast", "Breast ultrasound", "breast-ultrasound"),
        Task("fetal", "Fetal planes", "fetal-planes"),
        Task("pacs", "PACS", "pacs", is_medical=False),
    )
}
STEADY_DEVELOPMENT_TASKS = ("dr", "breast")
"""The tasks whose target labels were used to choose the design of `steady`."""
RANKING, STREAMS = Study("ranking", "leaderboard"), Study("streams", "stream-study")
STUDIES = {study.name: study for study in (RANKING, STREAMS)}

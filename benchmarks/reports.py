"""How `load_scores`, `load_predictions` and `collect` scale with the number of runs and of images."""

from collections.abc import Callable
from pathlib import Path

import tta_bench
from benchmarks.scaling import invoke_command, print_scaling_table
from benchmarks.synthetic_records import write_synthetic_sweep

_PLOTTED_ROWS = "--algorithm source,t3a,funotta"
_COLLECT_OPTIONS = [
    "",
    *(f"--format {name}" for name in ("markdown", "latex", "latex-tabular", "csv", "json")),
    f"--format html {_PLOTTED_ROWS}",
    "--selection all",
    "--metric all",
    "--bootstrap 1000",
    "--baseline source",
    "--group-by sex",
    *(f"--report {name}" for name in ("cost", "classes", "ranks", "recalibration")),
]

ROWS: dict[str, Callable[[Path], object]] = {
    "`load_scores`": tta_bench.load_scores,
    '`load_scores(metrics="accuracy")`': lambda path: tta_bench.load_scores(path, metrics="accuracy"),
    "`load_predictions`": lambda path: tta_bench.load_predictions(path, algorithm="funotta", target="site 1", seed=0),
    **{
        f"`{f'collect {options}'.strip()}`": lambda path, options=options: invoke_command(
            "collect", path, *options.split()
        )
        for options in _COLLECT_OPTIONS
    },
    f"`collect --figures DIRECTORY {_PLOTTED_ROWS}`": lambda path: invoke_command(
        "collect", path, "--figures", path / "figures", *_PLOTTED_ROWS.split()
    ),
}


def benchmark_reports(temporary_directory: Path) -> None:
    small, many_runs, many_images = (temporary_directory / name for name in ("small", "many-runs", "many-images"))
    run_count = write_synthetic_sweep(small, target_count=2, seed_count=2, image_count=350)
    large_run_count = write_synthetic_sweep(many_runs, target_count=8, seed_count=5, image_count=350)
    write_synthetic_sweep(many_images, target_count=2, seed_count=2, image_count=3500)
    inputs = {f"{run_count:,} runs of 350 images": small, f"{large_run_count:,} runs": many_runs}
    print_scaling_table(inputs | {"3,500 images": many_images}, ROWS)

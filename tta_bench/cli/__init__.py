"""The command line, and the only package that prints.

The commands import the library lazily, so `--help` imports no NumPy and `collect` imports no torch.
"""

from tta_bench.cli import adapt, check, collect, leaderboard, maintenance, sweep
from tta_bench.cli.application import create_app

_DESCRIPTION = "A benchmark suite for test-time adaptation in medical imaging. Research software, not a medical device."

app = create_app(
    {
        "sweep": sweep.run_sweep_command,
        "collect": collect.run_collect_command,
        "paper": sweep.run_paper_command,
        "leaderboard": leaderboard.run_leaderboard_command,
        "check": check.run_check_command,
        "status": maintenance.run_status_command,
        "clean": maintenance.run_clean_command,
        "list": maintenance.run_list_command,
        "adapt": adapt.run_adapt_command,
    },
    _DESCRIPTION,
)

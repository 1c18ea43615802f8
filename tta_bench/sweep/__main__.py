from tta_bench.cli.application import create_app
from tta_bench.cli.sweep import run_sweep_command

if __name__ == "__main__":
    create_app({"sweep": run_sweep_command})()

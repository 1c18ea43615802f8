from tta_bench.cli.application import create_app
from tta_bench.cli.collect import run_collect_command

if __name__ == "__main__":
    create_app({"collect": run_collect_command})()

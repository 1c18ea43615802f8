"""Launchers, which decide where and when jobs run. A launcher's module is imported only when it is used."""

from collections.abc import Callable

from tta_bench.core.errors import InputError, format_unknown_name
lazy from tta_bench.sweep.launchers.base import Launcher, LaunchSettings
lazy from tta_bench.sweep.launchers.inline import InlineLauncher
lazy from tta_bench.sweep.launchers.local import LocalLauncher
lazy from tta_bench.sweep.launchers.slurm.launcher import SlurmLauncher

_LAUNCHER_FACTORIES: dict[str, Callable[[LaunchSettings], Launcher]] = {
    "local": lambda settings: LocalLauncher(settings),
    "inline": lambda settings: InlineLauncher(settings),
    "slurm": lambda settings: SlurmLauncher(settings),
}
LAUNCHER_NAMES = list(_LAUNCHER_FACTORIES)


def check_launcher_name(name: str) -> None:
    if name not in _LAUNCHER_FACTORIES:
        raise InputError(format_unknown_name("launcher", name, LAUNCHER_NAMES))


def create_launcher(name: str, settings: LaunchSettings) -> Launcher:
    """Return the launcher that is registered as `name`. Nothing is started or submitted."""
    check_launcher_name(name)
    return _LAUNCHER_FACTORIES[name](settings)

"""Package data: sweep files, templates and the paper's published scores."""

from pathlib import Path

PACKAGE_DATA_DIRECTORY = Path(__file__).parent


def list_shipped_sweeps() -> dict[str, Path]:
    """Return the path of each shipped sweep file by its name, sorted by name."""
    directory = PACKAGE_DATA_DIRECTORY / "sweeps"  # in a wheel, where setup.py puts the checkout's sweeps/
    if not directory.is_dir():
        directory = PACKAGE_DATA_DIRECTORY.parent.parent / "sweeps"
    return dict(sorted((path.stem, path) for path in directory.rglob("*.yaml")))

"""The package list, which setup.cfg cannot express: discovered packages plus a directory from outside them."""

from setuptools import find_packages, setup

SWEEPS_PACKAGE = "tta_bench.resources.sweeps"

setup(packages=[*find_packages(include=["tta_bench*"]), SWEEPS_PACKAGE], package_dir={SWEEPS_PACKAGE: "sweeps"})

"""`tta-bench adapt`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tta_bench.cli.options import PluginsOption
from tta_bench.core.errors import InputError
lazy from tta_bench.core.config import validate_config
lazy from tta_bench.core.plugins import load_plugins
lazy from tta_bench.core.yaml_loader import parse_yaml
lazy from tta_bench.data.images.decode import raise_pillow_pixel_limit
lazy from tta_bench.inference import NOTICE, AdaptOptions, ModelOptions, adapt_directory
lazy from tta_bench.models.device import configure_process


def run_adapt_command(
    checkpoint: Annotated[Path, Argument(exists=True, dir_okay=False, help="A sweep's checkpoint, or a state dict.")],
    images: Annotated[Path, Argument(exists=True, file_okay=False, help="A directory of unlabelled images.")],
    output: Annotated[Path | None, Option("--out", dir_okay=False, help="The CSV; else standard output.")] = None,
    report: Annotated[Path | None, Option(dir_okay=False, help="Write the site report, an HTML page.")] = None,
    force: Annotated[bool, Option("--force", help="Replace --out and --report, whatever they hold.")] = False,
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="List unreadable files, and go on.")] = False,
    algorithm: Annotated[str | None, Option(help="Any registered name; by default the state's, or views.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="A setting, as in lr=1e-4. Repeatable.")] = None,
    state: Annotated[Path | None, Option(dir_okay=False, help="Continue from this file, and save to it.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 32,
    backbone: Annotated[str | None, Option(help="For a state dict: its timm or torchvision name.")] = None,
    classes: Annotated[str | None, Option(help="For a state dict: class names in output order, with commas.")] = None,
    preprocess: Annotated[str | None, Option(help="For a state dict: plain, fundus or fundus-dr.")] = None,
    image_size: Annotated[int | None, Option(min=16, max=4096, help="For a state dict; 224 if not given.")] = None,
    fit: Annotated[str | None, Option(help="For a state dict: stretch (the default) or pad.")] = None,
    crop: Annotated[str | None, Option(help="For a state dict: the fundus crop, disc or threshold.")] = None,
    mean: Annotated[str | None, Option(help="For a state dict: the input mean, as in 0.5,0.5,0.5.")] = None,
    std: Annotated[str | None, Option(help="For a state dict: the input standard deviation, likewise.")] = None,
    sigmoid: Annotated[bool, Option("--sigmoid", help="For a state dict: its one output is a logit.")] = False,
    weights_key: Annotated[str | None, Option(help="For a file of several models: the key of one.")] = None,
    global_pool: Annotated[str | None, Option(help="For a state dict: timm's pooling, such as token or avg.")] = None,
    plugins: PluginsOption = None,
) -> None:
    """Adapt a model on a directory of images, and write each image's probabilities. Not a medical device."""
    raise_pillow_pixel_limit()
    configure_process()
    load_plugins(plugins or ())
    model_values = {
        "backbone": backbone,
        "classes": _split_list(classes) or [],
        "preprocess": preprocess,
        "image_size": image_size,
        "fit": fit,
        "crop": crop,
        "mean": _split_list(mean),
        "std": _split_list(std),
        "sigmoid": sigmoid,
        "weights_key": weights_key,
        "global_pool": global_pool,
    }
    model = validate_config(ModelOptions, model_values, "the options")
    parsed_settings = dict(map(_parse_setting, settings or ()))
    print(NOTICE, file=sys.stderr)
    options = AdaptOptions(
        checkpoint, images, model, algorithm, parsed_settings, batch_size, state, output, force, report, skip_unreadable
    )
    result = adapt_directory(options, lambda table: print(table, end="", flush=True))
    print(result.summary.format_text(), file=sys.stderr)


def _split_list(text: str | None) -> list[str] | None:
    return [item.strip() for item in text.split(",")] if text else None


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, separator, value = setting.partition("=")
    if not separator:
        raise InputError(f"--set {setting}: expected key=value, as in lr=1e-4")
    return key.strip(), parse_yaml(value, f"--set {key}")

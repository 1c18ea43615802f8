"""Locates pretrained weights: in a directory, in the Hugging Face cache, or by one download with retries."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache
lazy from huggingface_hub.errors import RemoteEntryNotFoundError
lazy from timm.models import PretrainedCfg
lazy from timm.models._hub import HF_WEIGHTS_NAME, _get_safe_alternatives, hf_split, load_model_config_from_path

from tta_bench.core.errors import InputError

logger = logging.getLogger(__name__)

HUB_PREFIX, DIRECTORY_PREFIX = "hf-hub:", "local-dir:"
RETRY_DELAY_SECONDS = (1, 4)


@dataclass(frozen=True)
class Repository:
    """A timm model on the hub or in a directory.

    Attributes:
        architecture: The timm name of the architecture.
        arguments: Its keyword arguments.
        config: timm's `pretrained_cfg`, with the normalization and any class names.
        weights_path: The local file of weights, or None if it was not requested.
    """

    architecture: str
    arguments: dict[str, Any]
    config: dict[str, Any]
    weights_path: Path | None


def is_repository_name(name: str) -> bool:
    return name.startswith((HUB_PREFIX, DIRECTORY_PREFIX))


def resolve_weights_path(config: PretrainedCfg) -> Path | None:
    """Return the local file of a timm model's weights. A cached file is used without any request to the hub.

    Args:
        config: The model's pretrained configuration.

    Returns:
        None if the weights are not on the hub; timm then downloads and caches them from their own URL.
    """
    if not config.hf_hub_id:
        return None
    file_names = _list_weight_file_names(config.hf_hub_filename)
    return _resolve_hub_file(config.hf_hub_id, file_names, f"{config.architecture}.{config.tag}")


def resolve_repository(name: str, data_directory: Path, with_weights: bool) -> Repository:
    """Read the configuration of an `hf-hub:` or `local-dir:` name, and locate its weights.

    Args:
        name: `hf-hub:owner/model`, with an optional `@revision`, or `local-dir:path`.
        data_directory: The directory that a relative `local-dir:` path is under.
        with_weights: Whether to locate the weights too.
    """
    location = name.partition(":")[2]
    if name.startswith(HUB_PREFIX):
        directory = _resolve_hub_file(location, ["config.json"], name).parent
    else:
        directory = data_directory / Path(location).expanduser()
    try:
        config, architecture, arguments = load_model_config_from_path(directory)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"the backbone {name} has no config.json in timm's format ({type(error).__name__}: {error})"
        ) from None
    file_names = _list_weight_file_names(None)
    if not with_weights:
        weights_path = None
    elif name.startswith(HUB_PREFIX):
        weights_path = _resolve_hub_file(location, file_names, name)
    else:
        weights_path = next((directory / name for name in file_names if (directory / name).is_file()), None)
        if weights_path is None:
            raise InputError(f"the backbone {name}: {directory} has no {' or '.join(file_names)}")
    return Repository(architecture, arguments, config, weights_path)


def _list_weight_file_names(file_name: str | None) -> list[str]:
    file_name = file_name or HF_WEIGHTS_NAME
    return [*_get_safe_alternatives(file_name), file_name]


def _resolve_hub_file(hub_id: str, file_names: Sequence[str], model_name: str) -> Path:
    """Return the first of `file_names` that is cached, or else download the first that the repository has."""
    try:
        repository, revision = hf_split(hub_id)
        for file_name in file_names:
            if isinstance(cached_path := try_to_load_from_cache(repository, file_name, revision=revision), str):
                return Path(cached_path)
    except (ValueError, AssertionError) as error:
        raise InputError(f"the backbone {model_name} is not a valid hub name: {error}") from None
    logger.info("Downloading %s of %s", file_names[0], model_name)
    for delay_seconds in RETRY_DELAY_SECONDS:
        with suppress(Exception):  # the HTTP client's errors have no common base class
            return _download_first_file(repository, revision, file_names)
        time.sleep(delay_seconds)
    try:
        return _download_first_file(repository, revision, file_names)
    except Exception as error:
        command = f"hf download {repository}" + (f" --revision {revision}" if revision else "")
        raise InputError(
            f"the weights {model_name} are not in the Hugging Face cache, and the download failed "
            f"({type(error).__name__}: {str(error)[:200]}). On a machine with internet access, run `{command}` and "
            "copy the cache"
        ) from None


def _download_first_file(repository: str, revision: str | None, file_names: Sequence[str]) -> Path:
    for file_name in file_names[:-1]:
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, file_name, revision=revision))
    return Path(hf_hub_download(repository, file_names[-1], revision=revision))

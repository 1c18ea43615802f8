"""docs/sweep-keys.md and docs/python.md agree with the code that they describe."""

import ast
import dataclasses
import inspect
import re

import pytest
from helpers import ROOT, build_confident_model
from pydantic import BaseModel, TypeAdapter

import tta_bench
from tta_bench.core.yaml_loader import parse_yaml
from tta_bench.data.config import DatasetConfig
from tta_bench.data.corrupted_targets import CorruptionsConfig
from tta_bench.data.readers.manifest import ManifestColumns
from tta_bench.data.streams import StreamSpec
from tta_bench.experiments.replay import Experiment
from tta_bench.metrics import METRICS
from tta_bench.models.training_config import TrainingConfig
from tta_bench.sweep.config import BackboneConfig, SweepConfig, UpperBoundConfig
from tta_bench.sweep.launchers.config import ResourceConfig, SlurmConfig
from tta_bench.sweep.search_config import AlgorithmConfig, Distribution

MODELS_BY_HEADING = {
    "Top level": SweepConfig,
    "dataset": DatasetConfig,
    "dataset.columns": ManifestColumns,
    "dataset.corruptions": CorruptionsConfig,
    "algorithms": AlgorithmConfig,
    "algorithms.distributions": Distribution,
    "backbones": BackboneConfig,
    "train": TrainingConfig,
    "streams": StreamSpec,
    "upper_bound": UpperBoundConfig,
    "resources": ResourceConfig,
    "slurm": SlurmConfig,
}
SPECIAL_DEFAULTS = {
    (SweepConfig, "name"): "the file's name",  # the reader supplies it, so the schema requires it
    (CorruptionsConfig, "names"): f"all {len(CorruptionsConfig().names)}",
}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
MAX_LISTED_CHOICES = 6


def read_section(page_name, heading):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    (section,) = re.findall(rf"^## `?{re.escape(heading)}`?\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)
    return section


def read_table(page_name, heading, first_header):
    """Return a section's table as {name: other cells}, for each name in code font in a row's first cell."""
    (table,) = re.findall(rf"^\| {first_header} .*\n.*\n((?:\|.*\n)+)", read_section(page_name, heading), re.MULTILINE)
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]
    return {name: cells for names, *cells in rows for name in re.findall("`(.+?)`", names)}


def join_alternatives(descriptions):
    *others, last = descriptions
    return f"{', '.join(others)} or {last}" if others else last


def describe_type(schema, definitions):
    """Return the text of the Type column for a JSON schema."""
    if "$ref" in schema:
        return describe_type(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        descriptions = [describe_type(item, definitions) for item in alternatives if item.get("type") != "null"]
        is_any_scalar = set(descriptions) == {"string", "integer", "number", "boolean"}
        return "value" if is_any_scalar else join_alternatives(descriptions)
    if "const" in schema:
        return f"`{str(schema['const']).lower()}`"
    if 0 < len(schema.get("enum", ())) <= MAX_LISTED_CHOICES:
        return join_alternatives([f"`{choice}`" for choice in schema["enum"]])
    if schema["type"] == "array":
        items = schema.get("prefixItems")
        noun, space, bounds = describe_type(items[0] if items else schema["items"], definitions).partition(" ")
        return f"list of {f'{len(items)} ' if items else ''}{noun}s{space}{bounds}"
    if schema.get("format") == "regex":
        return "regular expression"
    if {"minimum", "maximum"} <= schema.keys():
        return f"{schema['type']} from {schema['minimum']} to {schema['maximum']}"
    bounds = " and ".join(f"{symbol} {schema[key]}" for key, symbol in BOUND_SYMBOLS.items() if key in schema)
    return f"{'mapping' if schema['type'] == 'object' else schema['type']} {bounds}".strip()


def format_member(owner, name):
    """Return an attribute's name, or a method's name with its parameters."""
    if not inspect.ismethod(member := getattr(owner, name)) and not inspect.isfunction(member):
        return name
    parameters = [format_parameter(parameter) for parameter in inspect.signature(member).parameters.values()]
    return f"{name}({', '.join(parameter for parameter in parameters if parameter != 'self')})"


def format_parameter(parameter):
    return f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name


def test_key_reference_has_a_section_for_every_mapping():
    definitions = SweepConfig.model_json_schema()["$defs"]
    expected = {"SweepConfig", *(name for name, schema in definitions.items() if "properties" in schema)}
    assert {model.__name__ for model in MODELS_BY_HEADING.values()} == expected


@pytest.mark.parametrize(("heading", "model"), MODELS_BY_HEADING.items())
def test_key_reference_gives_every_key_with_its_type(heading, model):
    schema = model.model_json_schema()
    expected = {key: describe_type(item, schema.get("$defs")) for key, item in schema["properties"].items()}
    assert {key: cells[0] for key, cells in read_table("sweep-keys.md", heading, "Key").items()} == expected


@pytest.mark.parametrize(("heading", "model"), MODELS_BY_HEADING.items())
def test_key_reference_gives_every_default(heading, model):
    for key, (_, default_text, _) in read_table("sweep-keys.md", heading, "Key").items():
        field = model.model_fields[key]
        if (model, key) in SPECIAL_DEFAULTS:
            assert default_text == SPECIAL_DEFAULTS[model, key]
        elif field.is_required() or default_text == "required":
            assert (field.is_required(), default_text) == (True, "required"), key
        elif default_text.startswith("`"):
            value = parse_yaml(default_text.strip("`"), key)
            assert TypeAdapter(field.rebuild_annotation()).validate_python(value) == field.default, key
        else:  # words may describe only a default that is unset, or a mapping that has its own section
            assert field.default in (None, [], {}) or isinstance(field.default, BaseModel), key


@pytest.mark.parametrize("name", tta_bench.__all__)
def test_api_reference_gives_every_argument_with_its_default(name):
    parameters = inspect.signature(getattr(tta_bench, name)).parameters.values()
    documented_defaults = {
        argument: ast.literal_eval(text.strip("`")) if text.startswith("`") else text
        for argument, (text, _) in read_table("python.md", name, "Argument").items()
    }
    expected_defaults = {}
    for parameter in parameters:
        absent_default = "none" if parameter.kind is parameter.VAR_KEYWORD else "required"
        has_default = parameter.default is not parameter.empty
        expected_defaults[format_parameter(parameter)] = parameter.default if has_default else absent_default
    assert documented_defaults == expected_defaults

    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    ellipsis = ", ..." if len(positional) < len(parameters) else ""
    assert f"`{name}({', '.join(positional)}{ellipsis})`" in read_section("python.md", name)


def test_api_reference_gives_every_member_of_an_experiment():
    expected = {field.name for field in dataclasses.fields(Experiment)}
    expected |= {format_member(Experiment, name) for name in dir(Experiment) if not name.startswith("_")}
    assert set(read_table("python.md", "Experiment", "Member")) == expected


def test_api_reference_gives_every_member_of_an_adapter():
    adapter = tta_bench.adapt(build_confident_model(), "source")
    expected = {format_member(adapter, name) for name in dir(adapter) if not name.startswith("_")}
    assert set(read_table("python.md", "OnlineAdapter", "Member")) == expected


def test_api_reference_gives_every_column_of_the_scores(completed_sweep):
    scores = tta_bench.load_scores(completed_sweep / "out")
    expected = set(scores.columns[: scores.columns.get_loc("key") + 1])  # the settings follow `key`
    assert set(read_table("python.md", "load_scores", "Column")) == expected


def test_statistics_page_gives_every_metric():
    assert set(read_table("statistics.md", "Metrics", "`--metric`")) == set(METRICS)

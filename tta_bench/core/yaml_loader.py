"""Parses YAML without implicit typing: every scalar is a string, which the schema converts.

So `1e-4` is a number where the schema expects one, and a site named `no` or `010` keeps its name.
"""

import re
from typing import Any

import yaml

from tta_bench.core.errors import InputError

MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(text: str, location: object) -> Any:
    """Return the content of the YAML document `text`. Errors name `location`, a path or an option."""
    try:
        loader = _Loader(text.replace("\xa0", " "))  # no-break spaces, as pasted from a web page
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root, location)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab_hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{location}{line}: {error.problem}{tab_hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(str(error) if isinstance(error, InputError) else f"{location}: {error}") from None
    except RecursionError:
        raise InputError(f"{location} is nested too deeply") from None


def _check_nodes(root: yaml.Node, location: object) -> None:
    """Refuse duplicate keys, of which PyYAML would keep the last, and aliases that expand without bound."""
    stack = [root]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node = stack.pop()
        if isinstance(node, yaml.SequenceNode):
            stack += node.value
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in keys:
                    problem = f"{key.value!r} is given twice" if isinstance(key.value, str) else "a key must be a word"
                    raise InputError(f"{location}, line {key.start_mark.line + 1}: {problem}")
                keys.add(key.value)
                stack.append(value)
        if len(stack) > MAX_VALUES:
            break
    raise InputError(f"{location} expands to over the limit of {MAX_VALUES:,} values")

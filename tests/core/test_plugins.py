"""Registering an entry again, and the versions of entries that files and notebooks define."""

import importlib

import pytest
from processes import run_python

from tta_bench.algorithms import algorithms
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes, hash_file, hash_json
from tta_bench.core.plugins import get_algorithm_version, load_plugins

pytestmark = pytest.mark.usefixtures("restore_registry")
CELL = """
import logging, torch
from tta_bench.algorithms import Adapter, algorithms

logger = logging.getLogger("notebook")
OPTIONS = {"offset": 1.0, "names": {"a", "b", "c"}}
WEIGHTS = torch.ones(3)

def scale(logits):
    return logits * 2

@algorithms.register("mine")
class Mine(Adapter):
    class Settings(Adapter.Settings):
        temperature: float = 1.5

    @torch.no_grad()
    def step(self, batch):
        logger.debug("step")
        return scale(self.source.head(batch.features)) / self.settings.temperature + OPTIONS["offset"] * WEIGHTS
"""


def get_current_version():
    load_plugins([])
    return get_algorithm_version(algorithms["mine"])


@pytest.mark.parametrize("namespace", [{"__name__": "__main__"}, {}], ids=["notebook", "exec"])
def test_running_cell_again_replaces_entry_and_keeps_version(namespace):
    exec(CELL, namespace)
    version = get_current_version()
    exec("# a comment\n" + CELL, namespace)
    assert algorithms["mine"] is namespace["Mine"]
    assert get_current_version() == version != "1"


@pytest.mark.parametrize("module_name", ["__main__", "builtins"])
@pytest.mark.parametrize(
    ("old", "new"),
    [("/ self", "* self"), ("1.5", "2.5"), ("* 2", "* 3"), ('": 1.0', '": 2.0'), ("ones", "zeros")],
    ids=["method", "default setting", "helper function", "global dict", "global tensor"],
)
def test_editing_cell_changes_version(module_name, old, new):
    namespace = {"__name__": module_name}
    exec(CELL, namespace)
    version = get_current_version()
    exec(CELL.replace(old, new).replace("class Mine", "class Renamed"), namespace)
    assert get_current_version() != version


def test_changing_global_in_another_cell_changes_version_of_next_sweep_only():
    namespace = {"__name__": "__main__"}
    exec(CELL, namespace)
    version = get_current_version()
    namespace["OPTIONS"]["offset"] = 5.0
    assert get_algorithm_version(algorithms["mine"]) == version
    assert get_current_version() != version


def test_script_has_same_version_in_new_process_and_state_version_is_its_file_hash(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(
        CELL + "from tta_bench.core.plugins import get_algorithm_version as get\n"
        "print(get(Mine), get(Mine, prefer_files=True))"
    )
    sweep_version, state_version = run_python(path).split()
    exec(CELL, {"__name__": "__main__"})
    assert sweep_version == get_current_version()
    assert state_version == f"1+{hash_json([hash_file(path)])}"


def test_edited_plugin_file_is_loaded_again(tmp_path):
    path = tmp_path / "plugin.py"
    path.write_text(CELL)
    load_plugins([str(path)])
    entry = algorithms["mine"]
    load_plugins([str(path)])
    assert algorithms["mine"] is entry
    path.write_text(CELL.replace('"mine"', '"renamed"'))
    assert get_algorithm_version(entry) == f"1+{hash_json([hash_bytes(CELL.encode())])}"
    load_plugins([str(path)])
    assert "mine" not in algorithms
    assert get_algorithm_version(algorithms["renamed"]) == f"1+{hash_json([hash_file(path)])}"


def test_edited_module_keeps_version_until_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_module.py").write_text(CELL)
    module = importlib.import_module("edited_module")
    version = get_current_version()
    (tmp_path / "edited_module.py").write_text(CELL.replace("* 2", "* 2.5"))
    assert get_current_version() == version
    importlib.reload(module)
    assert get_current_version() != version


def test_name_of_builtin_or_of_another_module_is_refused(tmp_path):
    with pytest.raises(InputError, match="'tent' is already taken"):
        exec(CELL.replace('"mine"', '"tent"'), {"__name__": "__main__"})
    (tmp_path / "twice.py").write_text(CELL * 2)
    with pytest.raises(InputError, match="'mine' is already taken"):
        load_plugins([str(tmp_path / "twice.py")])
    (tmp_path / "once.py").write_text(CELL)
    load_plugins([str(tmp_path / "once.py")])
    with pytest.raises(InputError, match="'mine' is already taken"):
        exec(CELL, {"__name__": "__main__"})

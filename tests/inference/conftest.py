import pytest

from tta_bench import inference


@pytest.fixture(autouse=True)
def stateful_default_algorithm(monkeypatch):
    """The real default has no state, so it would pass every test of what a run has or has not adapted on."""
    monkeypatch.setattr(inference, "DEFAULT_ALGORITHM", "steady")

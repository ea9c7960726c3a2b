import importlib.util

import pytest

from primitive_cache.backends.onednn import schedule

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(autouse=True)
def early_binding(monkeypatch):
    """So that two calls of a plan take both of its ways."""
    monkeypatch.setattr(schedule, "_UNBOUND_CALLS", 1)


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same weights and inputs, whichever others ran."""
    pytest.importorskip("torch").manual_seed(0)

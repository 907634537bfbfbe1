import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture
def device(backend):
    """Where the back end wants its tensors."""
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    importlib.import_module("torch").compiler.reset()

import pytest

from numbakern.base import options
from numbakern.call.plan import plans


@pytest.fixture
def choose(monkeypatch):
    """Forces a kernel with a config, while the forward kernel of that name keeps its own."""

    def force(kernel, config):
        monkeypatch.setattr(kernel, "choose", lambda *_: config)
        return options.override(kernel=kernel.name)

    plans.clear()
    yield force
    plans.clear()

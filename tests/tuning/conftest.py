import pytest

from numbakern.dispatch import tables
from numbakern.tuning import tuner


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The user's tables and the shipped ones are in scratch folders, while the cache of kernels stays where it is."""
    monkeypatch.setattr(tables, "cache_directory", lambda: tmp_path / "user")
    monkeypatch.setattr(tables, "_SHIPPED", tmp_path / "shipped")
    tuner.forget()
    yield tmp_path
    tuner.forget()

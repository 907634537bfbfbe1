import pytest


def pytest_itemcollected(item):
    """A test that `compiles` kernels for itself is `exhaustive`, except on the `numpy` back end."""
    if item.get_closest_marker("compiles") and item.callspec.params["backend"] != "numpy":
        item.add_marker(pytest.mark.exhaustive)

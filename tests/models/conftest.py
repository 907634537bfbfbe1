import inspect

import pytest


@pytest.fixture
def plain_modeling(monkeypatch):
    """A model's module in transformers, with PyTorch's arithmetic in place of any other package's kernels."""

    def load(name):
        pytest.importorskip("torch")
        module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
        for attribute, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__module__ == module.__name__:
                monkeypatch.setattr(module, attribute, inspect.unwrap(value))
        return module

    return load

import pytest

import numbakern as nk

_SMALL = 64
"""Libraries read counts and the edges of an array on the host."""


@pytest.fixture
def no_downloads(monkeypatch):
    """A library that turns a large `Array` into a NumPy array fails the test. `nk.asnumpy` still works."""
    download = nk.Array.__array__

    def only_small(x, *args, **kwargs):
        labels = x.ndim == 1 and x.dtype.kind == "i"  # scikit-learn counts and binarizes any GPU library's on the host
        if x.size > _SMALL and not labels:
            pytest.fail(f"an Array of shape {x.shape} was copied to the host")
        return download(x, *args, **kwargs)

    monkeypatch.setattr(nk.Array, "__array__", only_small)

"""Running one piece of NumPy code on NumPy arrays and on `Array`s, and comparing all that a script could see."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.strategies import assert_same


def assert_as_numpy(call, *twins, rtol=0):
    """`call` gives the same results, views and writes for both arrays of each twin, or raises the same error."""
    hosts, arrays = ([twin[side] for twin in twins] for side in (0, 1))
    try:
        want = call(*hosts)
    except (ValueError, TypeError, IndexError) as error:
        with pytest.raises(next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind))):
            call(*arrays)
    else:
        _compare(call(*arrays), want, twins, rtol)
    for host, array in twins:
        assert_same(array, host)


def _compare(got, want, twins, rtol):
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            _compare(*pair, twins, rtol)
    elif not isinstance(want, np.ndarray | np.generic):
        assert got == want
    else:
        assert isinstance(got, nk.Array)
        if rtol:
            scale = np.abs(want).max(initial=1) if want.dtype.kind in "fc" else 0
            np.testing.assert_allclose(nk.asnumpy(got), want, 0, rtol * scale, strict=True)
        else:
            assert_same(got, want)
        for host, array in twins:
            assert np.shares_memory(got, array) == (viewed := np.shares_memory(want, host))
            assert not viewed or got.flags.writeable != want.__array_interface__["data"][1]

"""Arrays that wrap others take over operators, ufuncs and functions from an `Array`."""

import operator
import subprocess
import sys

import numpy as np
import pytest

import numbakern as nk

pytestmark = pytest.mark.targets("numpy", gpu=False)
A, B = np.array([[1, 2], [3, 4]]), np.array([[4, 2], [1, 3]])
NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"
ELEMENTWISE = [*(getattr(operator, name) for name in NAMES.split()), np.maximum, np.subtract]
in_both_orders = pytest.mark.parametrize("order", [1, -1])


@in_both_orders
@pytest.mark.parametrize(
    "call",
    [*ELEMENTWISE, operator.matmul, lambda *pair: np.concatenate(pair), lambda *pair: np.where(A > 2, *pair)],
)
def test_dask_stays_lazy(backend, call, order):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    computed = []
    lazy = da.from_delayed(dask.delayed(lambda: computed.append(1) or B)(), B.shape, B.dtype)
    result = call(*(nk.asarray(A), lazy)[::order])
    assert isinstance(result, da.Array) and not computed
    np.testing.assert_array_equal(np.asarray(result.compute(scheduler="synchronous")), call(*(A, B)[::order]))


def test_dask_may_be_asked_first_when_it_has_never_met_an_array(backend, monkeypatch):
    pytest.importorskip("dask.array")
    monkeypatch.setenv("NUMBAKERN_BACKEND", backend)
    code = "import numpy, dask.array as da, numbakern as nk; print(type(numpy.maximum(da.ones(2), nk.zeros(2, 'f4'))))"
    assert "dask.array" in subprocess.check_output([sys.executable, "-c", code], text=True)


@in_both_orders
@pytest.mark.parametrize("call", ELEMENTWISE)
def test_xarray_keeps_its_labels(backend, call, order):
    xarray = pytest.importorskip("xarray")
    labelled = xarray.DataArray(B, {"row": ["a", "b"]}, ("row", "column"))
    result = call(*(nk.asarray(A), labelled)[::order])
    assert isinstance(result.data, nk.Array)
    xarray.testing.assert_identical(result.copy(data=nk.asnumpy(result.data)), call(*(A, labelled)[::order]))


@in_both_orders
@pytest.mark.parametrize("call", ELEMENTWISE[:7] + ELEMENTWISE[-8:])
def test_pandas_keeps_its_labels(backend, call, order):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(B, ["a", "b"], ["c", "d"])
    for a, labelled in ((A, frame), (A[0], frame), (A[0], frame["c"])):
        assert call(*(nk.asarray(a), labelled)[::order]).equals(call(*(a, labelled)[::order]))


@pytest.mark.parametrize(("library", "name"), [("xarray", "DataArray"), ("pandas", "DataFrame")])
def test_in_place_writes_the_array(backend, library, name):
    x = nk.asarray(A)
    operator.iadd(x, getattr(pytest.importorskip(library), name)(B))
    np.testing.assert_array_equal(nk.asnumpy(x), A + B)


def test_a_type_may_opt_out_of_ufuncs(backend):
    class Own:
        __array_ufunc__ = None

        def __radd__(self, other):
            return "own"

        __rmatmul__ = __gt__ = __radd__

    x = nk.asarray(A)
    assert (x + Own(), x @ Own(), x < Own()) == ("own",) * 3
    with pytest.raises(TypeError, match="does not support ufuncs"):
        x += Own()

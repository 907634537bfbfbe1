"""NumPy's functions that have no definition here run in CuPy or NumPy, and never lose a write."""

import collections
import io
import tracemalloc
import warnings

import numpy as np
import numpy.fft
import pytest
from numpy.testing import overrides

import numbakern as nk
from numbakern.arrays import lending
from tests.support.strategies import assert_same

pytestmark = [pytest.mark.targets("numpy", "sm_90"), pytest.mark.filterwarnings("ignore::numbakern.LendingWarning")]
A = np.array([[4.0, 1, 0.5], [1, 3, -1], [0.5, -1, 5]])

ON_CUPY = {
    "eigh": lambda x: np.linalg.eigh(x)._replace(eigenvectors=x),  # their signs are open
    "svd": lambda x: np.linalg.svd(x, compute_uv=False),
    "slogdet": np.linalg.slogdet,
    "solve": lambda x: np.linalg.solve(x, A[0]),
    "cholesky": np.linalg.cholesky,
    "inv": lambda x: np.linalg.inv(x.T),
    "lstsq": lambda x: np.linalg.lstsq(x, x[:, 0], rcond=None)[0],
    "rfft": lambda x: np.fft.rfft(x, 4, 0),
    "ifft2": lambda x: np.fft.ifft2(x[::-1] * 1j),
    "interp": lambda x: np.interp(x, [0, 1, 5], x[0], left=-1),
    "interp of tuples": lambda x: np.interp(x, (x.min(), x.max()), (0, 1)),
    "interp at a number": lambda x: np.interp(0.3, np.sort(x[0]), x[1]),
    "convolve": lambda x: np.convolve([1, 2], x[0]),
    "read-only": lambda x: np.fft.fft(np.broadcast_to(x[0], (2, 3))),
    "gradient": lambda x: np.gradient(x, edge_order=2),
    "unwrap": lambda x: np.unwrap(p=x * 2),
}
ON_NUMPY = {
    "spacing": np.spacing,
    "a method": lambda x: np.subtract.reduce(x, axis=1),
    "a keyword": lambda x: np.add(x, x, order="F"),
    "a callback": lambda x: np.piecewise(x, [x < 0, x > 3], [np.abs, lambda part: part * x[0, 0]]),
    "a scalar": np.linalg.cond,
    "a deque": lambda x: np.polyadd(collections.deque([x[0, 0], x[1, 1]]), x[0]),
    "a module": np.emath.sqrt,
}


def assert_like(got, want):
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for ours, theirs in zip(got, want, strict=True):
            assert_like(ours, theirs)
    else:
        assert (type(got), got.dtype, got.shape) == (nk.Array, want.dtype, want.shape)
        np.testing.assert_allclose(nk.asnumpy(got + 0), want, atol=1e-12)  # an op takes it, so it is on the back end


@pytest.mark.parametrize("name", ON_CUPY | ON_NUMPY)
def test_results_are_arrays(backend, name):
    call, x = (ON_CUPY | ON_NUMPY)[name], nk.asarray(A)
    assert_like(call(x), call(A))
    assert_same(x, A)


def test_errors_are_numpys(backend):
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.cholesky(nk.asarray(-A))
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(nk.zeros((2, 2)))
    with pytest.raises(ValueError, match="same length"):
        np.interp(nk.asarray(A), [0, 1], [0, 1, 2])


def test_a_kernels_fault_is_not_lost(backend):
    with pytest.raises(IndexError):
        nk.asnumpy(np.fft.fft(nk.take(nk.asarray(A), nk.asarray([0, 99]))))


def test_one_warning_names_the_function_and_the_remedy(backend, monkeypatch):
    monkeypatch.setattr(lending, "_cupy", lambda: None)
    x = nk.asarray(A)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            np.fft.rfft(x), np.linalg.eigh(x)
    assert [str(each.message).split()[0] for each in caught] == ["numpy.fft.rfft", "numpy.linalg.eigh"]
    for each in caught:
        assert (each.category, each.filename) == (nk.LendingWarning, __file__) and "CuPy" in str(each.message)


def test_scipys_ufuncs(backend):
    special = pytest.importorskip("scipy.special")
    assert_like(special.erf(nk.asarray(A)), special.erf(A))


def test_out_is_written(backend):
    x, out, host = nk.asarray(A), nk.zeros((3, 6), "c16"), np.zeros((3, 3), "c16")
    view = out[:, ::2]
    assert np.fft.fft(x, None, -1, None, view) is view
    assert np.fft.fft(x, out=host) is host
    assert_same(view, host)
    assert_same(host, np.fft.fft(A))
    assert np.spacing(x, out=x, where=A > 1) is x
    assert_same(x, np.where(A > 1, np.spacing(A), A))


def lent(function, *args, **kwargs):
    """The call as if the function had no definition of ours."""
    like = next(x for x in args if isinstance(x, nk.Array))
    return lending.lend(function, f"{function.__module__}.{function.__name__}", args, kwargs, like)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lent(np.fill_diagonal, x, 0),
        lambda x: lent(np.nan_to_num, x, copy=False),
        lambda x: lent(np.flip, x),
        lambda x: lent(np.meshgrid, x[0], x[1], copy=False),
        lambda x: lent(np.real_if_close, x + 0j),
        lambda x: lent(np.shares_memory, x, x),
        lambda x: lent(np.apply_along_axis, lambda row: row.fill(0), 0, x),
        lambda x: np.spacing.at(x, [0]),
    ],
)
def test_writes_and_views_are_refused(backend, call):
    x = nk.asarray(A)
    with pytest.raises(TypeError, match="cannot lend"):
        call(x)
    assert_same(x, A)


def test_what_loses_no_write_is_allowed(backend):
    x, host = nk.asarray(A), np.zeros((3, 3))
    assert_same(lent(np.median, x, overwrite_input=True), np.median(A))
    assert lent(np.diff, x, n=0) is x
    lent(np.copyto, host, x)
    assert_same(host, A)
    assert_same(x, A)


def test_each_of_numpys_functions_that_gives_a_view_or_writes_is_ours_or_refused(backend):
    """NumPy's own behaviour on a few forms of call says which these are."""
    if backend != "numpy":
        pytest.skip("the refusals are tested above")
    forms = [(), (0,), (1,), (0, 1), ((3, 3),), (A > 1, 9.0), ([0], 9.0), (np.array([[0]]), 9.0, 0), (A * 2,)]
    found = set()
    for function in overrides.get_overridable_numpy_array_functions():
        name = f"{function.__module__}.{function.__name__}"
        if name in lending.LIKE or "save" in name or "recfunctions" in name:
            continue
        for base, more in ((base, more) for base in (A, A[0]) for more in forms):
            host, x = base.copy(), nk.asarray(base)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    want = function(host, *(np.copy(y) if isinstance(y, np.ndarray) else y for y in more))
                except Exception:
                    continue
                views = [y for y in (want if isinstance(want, tuple | list) else [want]) if isinstance(y, np.ndarray)]
                if np.array_equal(host, base) and not any(np.shares_memory(y, host) for y in views):
                    continue
                found.add(function)
                try:
                    got = function(x, *(np.copy(y) if isinstance(y, np.ndarray) else y for y in more))
                except TypeError:
                    continue
            assert np.array_equal(x, host), name
            host += 1
            x += 1
            for ours, theirs in zip(got if isinstance(got, tuple | list) else [got], views, strict=False):
                assert np.array_equal(ours, theirs), name
    assert {np.copyto, np.putmask, np.put_along_axis, np.flip, np.split, np.diag, np.trim_zeros} <= found


def test_inside_capture_it_is_an_error(backend):
    with pytest.raises(ValueError, match=r"numpy\.fft\.fft would be lent.*inside nk\.capture"):
        nk.capture(np.fft.fft, nk.asarray(A))


@pytest.mark.filterwarnings("error::numbakern.LendingWarning")
def test_files_and_like(backend):
    x, file = nk.asarray(A), io.BytesIO()
    np.savez(file, first=x, second=x[0, 0])
    np.save(other := io.BytesIO(), x.T)
    assert_same(np.load(io.BytesIO(file.getvalue()))["first"], A)
    assert_same(np.load(io.BytesIO(other.getvalue())), A.T)
    for make in (
        lambda like: np.zeros(3, "i4", like=like),
        lambda like: np.arange(1, 7, 2, like=like),
        lambda like: np.asarray(A, like=like),
        lambda like: np.array([1, 2], like=like),
        lambda like: np.fromiter(range(3), "f4", like=like),
        lambda like: np.loadtxt(["1 2", "3 4"], like=like),
    ):
        assert_like(make(x), make(A))
    assert np.asarray(x, like=x) is x


@pytest.mark.targets("numpy", gpu=False)
def test_the_numpy_back_end_copies_nothing(backend):
    x = nk.zeros((512, 512))
    np.spacing(x[0])
    tracemalloc.start()
    try:
        result = np.spacing(x.T)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * x.nbytes
    finally:
        tracemalloc.stop()
    result[1] = 1
    assert result.sum(1)[1] == 512


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::numbakern.LendingWarning")
@pytest.mark.parametrize("name", ON_CUPY)
def test_cupy_keeps_the_data_on_the_gpu(name):
    pytest.importorskip("cupy")
    assert_like(ON_CUPY[name](nk.asarray(A)), ON_CUPY[name](A))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::numbakern.LendingWarning")
def test_cupy_is_ordered_between_other_streams():
    cupy = pytest.importorskip("cupy")
    ours, theirs = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    ones, x = nk.full((2048, 2048), 1.0), nk.zeros((2048, 2048))
    for step in range(1, 4):
        scaled = ones * step
        for _ in range(10):  # long enough for a read that does not wait to come first
            nk.matmul(ones, scaled, out=x, stream=ours)
        with theirs:
            spectrum = np.fft.rfft(x)
        nk.where(True, 0.0, ones, out=x, stream=ours)
        assert nk.asnumpy(nk.sum(spectrum[:, 0].real, stream=ours)) == step * 2048**3

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.base import dtypes
from numbakern.base.hardware import H100
from tests.support.checks import guarded, random
from tests.support.compiling import compiled
from tests.support.strategies import seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")


def ranked(row, largest):
    """Positions by Python's stable sort, with NaN above every number."""
    numbers = row.astype(dtypes.computed_as(row.dtype)).tolist()
    keys = [(True, 0) if math.isnan(number) else (False, number) for number in numbers]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)


def check(host, k, axis=-1, largest=True, x=None):
    want = np.apply_along_axis(ranked, axis, host, largest).take(np.arange(k), axis)
    with guarded(want.shape, host.dtype) as values, guarded(want.shape, np.int64) as indices:
        nk.topk(host if x is None else x, k, axis, largest=largest, out=(values, indices))
    np.testing.assert_array_equal(nk.asnumpy(indices), want)
    assert nk.asnumpy(values).tobytes() == np.take_along_axis(host, want, axis).tobytes()


@everywhere
@seeded(40)
@given(data=st.data())
def test_any_shape_strides_and_k(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 70]), min_size=1, max_size=3))
    host, x = data.draw(twins(shape, np.int32))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    k = data.draw(st.integers(0, shape[axis]))
    check(host, k, axis, data.draw(st.booleans()), x)


@pytest.mark.parametrize(
    ("width", "k"),
    [(50257, 50), (16385, 1), (40000, 3000), (1500, 1500), pytest.param(40000, 9000, marks=pytest.mark.exhaustive)],
)
def test_wide_rows_with_many_ties(backend, rng, width, k):
    check(random(rng, (2, width), nk.bfloat16), k)


def test_a_k_too_large_to_select(backend, rng):
    check(random(rng, 20000, np.float32), 17000)


@everywhere
@pytest.mark.parametrize(
    "dtype",
    [
        dtype if dtype in ("f4", "u8") else pytest.param(dtype, marks=pytest.mark.exhaustive)
        for dtype in dtypes.NUMBERS
        if dtype.kind != "c"
    ],
    ids=str,
)
def test_extreme_values(backend, rng, dtype):
    if dtype in dtypes.FLOATS:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7, 1]
    else:
        extremes = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    x = rng.choice(np.array(extremes, dtype), (3, 45))
    for largest in (True, False):
        for k in (7, 44):
            check(x, k, largest=largest)


def test_the_result_is_named_and_k_is_checked():
    with nk.options(backend="numpy"):
        result = nk.topk([1.0, 3.0, 2.0, 3.0], 3)
        assert (result.values.tolist(), result.indices.tolist()) == ([3, 3, 2], [1, 3, 2])
        with pytest.raises(ValueError, match="k is 3; expected 0 to 2"):
            nk.topk([1, 2], 3)
        with pytest.raises(TypeError, match=r"k is 1\.5"):
            nk.topk([1, 2], 1.5)


def test_keys_stay_in_registers():
    assert len(compiled(H100, nk.topk, np.empty((8, 128256), nk.bfloat16), 50)) == 3

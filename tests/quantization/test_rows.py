"""Indexing, gathering and joining quantized arrays, against the same on their values."""

import numpy as np
import pytest

import numbakern as nk
from tests.gemm.quantized.samples import quantized, values

SCHEMES = [("q4_k", None), ("q6_k", None), ("nvfp4", None), ("mxfp4", None), ("ternary", None), ("fp8_e4m3", (4, 128))]
KEYS = [3, -1, np.s_[4:10], np.s_[1:7], np.s_[::-2], np.s_[5:5], None, [7, 0, -1], np.array([[1, 2], [9, 1]])]


def assert_holds(q, want):
    q._scheme.check(q._parts)
    np.testing.assert_array_equal(values(q.to_host()), want, strict=True)


@pytest.mark.targets("numpy")
@pytest.mark.parametrize("place", [nk.asarray, lambda q: q], ids=["device", "host"])
@pytest.mark.parametrize("shape", [(10, 256), (10, 6, 256)])
@pytest.mark.parametrize(("format", "group_size"), SCHEMES)
def test_indexing_and_joining_change_no_value(backend, rng, format, group_size, shape, place):
    q = quantized(rng, shape, format, group_size)
    want, q = values(q), place(q)
    for key in KEYS:
        assert_holds(q[key], want[key])
    for cut in (4, 5, 0):
        assert_holds(nk.concatenate([q[cut:], q[:cut]]), np.roll(want, -cut, 0))
    assert_holds(nk.concatenate([q, q], -2), np.concatenate([want, want], -2))


def test_a_quantized_embedding(backend, rng):
    q, tokens = quantized(rng, (50, 256), "q6_k"), nk.asarray([[3, 49], [-50, 3]])
    want, q = values(q), nk.asarray(q)
    step = nk.capture(lambda: nk.take(q, tokens, axis=0))
    step()
    tokens[0, 0] = 7
    np.testing.assert_array_equal(nk.asnumpy(step()), want[[[7, 49], [0, 3]]])
    with pytest.raises(IndexError, match="50"):
        nk.asnumpy(nk.take(q, nk.asarray([50]), axis=0))


@pytest.mark.targets("numpy", gpu=False)
def test_joining_finds_one_scheme(backend, rng):
    w = rng.standard_normal((8, 128), np.float32)
    for arrays, group_size in (
        ([nk.quantize(w, "int4"), nk.quantize(w, "int4", symmetric=True)], 32),
        ([nk.quantize(w * size, "fp8_e4m3", group_size="tensor") for size in (1, 9)], "row"),
        ([nk.quantize(w[:rows], "int8", group_size=(4, 32)) for rows in (8, 3)], (4, 32)),
        ([nk.quantize(w[:rows], "int8", group_size=(4, 32)) for rows in (3, 8)], 32),
    ):
        joined = nk.concatenate(arrays)
        assert joined.group_size == group_size
        assert_holds(joined, np.concatenate(list(map(values, arrays))))


@pytest.mark.targets("numpy", gpu=False)
def test_what_is_refused(backend, rng):
    q = quantized(rng, (4, 64), "nvfp4")
    for call, error, message in (
        (lambda: q[4], IndexError, "4"),
        (lambda: q[0, 1], IndexError, "expected one index"),
        (lambda: q[0][0], IndexError, "two axes or more"),
        (lambda: nk.take(q, [0], 1), ValueError, "axis is 1"),
        (lambda: nk.concatenate([q, q], 1), ValueError, "any but the last"),
        (lambda: nk.concatenate([q, np.ones((4, 64))]), TypeError, r"arrays\[1\] is ndarray"),
        (lambda: nk.concatenate([q, quantized(rng, (4, 64), "int4")]), ValueError, r"arrays\[1\] is int4"),
        (lambda: nk.concatenate([q, quantized(rng, (4, 64), "nvfp4")]), ValueError, "another global_scale"),
    ):
        with pytest.raises(error, match=message):
            call()

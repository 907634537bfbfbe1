"""`@nk.elementwise`."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import numbakern as nk
from numbakern.base import hardware
from numbakern.compiler import startup
from tests.support.checks import assert_close, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.strategies import assert_same, seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")
GAIN = 2


@nk.elementwise
def leaky(x, slope=0.25):
    return x if x > 0 else slope * x


@nk.elementwise
def gelu(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return max(x, -30) / 2 * (1 + math.tanh(inner))


@everywhere
@seeded(8)
@given(data=st.data(), shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=8))
def test_broadcasting(backend, data, shapes):
    (a, x), (b, y) = (data.draw(twins(shape, "f4")) for shape in shapes.input_shapes)
    assert_same(leaky(x, y), np.where(a > 0, a, b * a))


@everywhere
def test_scalars_defaults_and_keywords(backend):
    a = np.array([-4, 3], "f2")
    assert isinstance(leaky(a), np.ndarray)
    assert_same(leaky(a), np.array([-1, 3], "f2"))
    assert_same(leaky(a, slope=-0.0), np.array([0, 3], "f2"))
    assert_same(leaky(a, 0.0), np.array([-0.0, 3], "f2"))
    with pytest.raises(TypeError, match="too many"):
        leaky(a, 1, 2)


@everywhere
@pytest.mark.parametrize(
    ("function", "dtype", "want"),
    [
        (lambda x: 1 if x > 2 else 0.5, "f4", np.array([0.5, 1], "f4")),
        (lambda x: x > 2, "f4", np.array([False, True])),
        (lambda x: int(x), "f2", np.array([1, 100])),
        (lambda x: math.sqrt(x), "i4", np.array([1.0, 10])),
        (lambda x: (x + x + x) // 4, "i1", np.array([0, 75], "i1")),
        (lambda x: x * 1j, "f4", np.array([1j, 100j], "c8")),
        (lambda x: abs(x), "c8", np.array([1, 100], "f4")),
        (lambda x: 1 / (x - 1), "f8", np.array([np.inf, 1 / 99])),
    ],
)
def test_results_are_alike_on_every_back_end(backend, function, dtype, want):
    op, x = nk.elementwise(function), np.array([1, 100], dtype)
    assert_same(op(x), want)
    assert_same(op(x[:0]), want[:0])


@everywhere
def test_several_results_and_a_given_dtype(backend, rng):
    a = random(rng, 37, "f4")
    split = nk.elementwise(dtype=("f2", "i1"))(lambda x: (abs(x), -1 if x < 0 else 1))
    sign = nk.empty(37, "i4")
    size, returned = split(nk.asarray(a), out=(None, sign))
    assert returned is sign
    assert_same(size, abs(a).astype("f2"))
    assert_same(sign, np.sign(a).astype("i4"))
    with pytest.raises(TypeError, match="dtype names 1 results; expected 2"):
        nk.elementwise(split, dtype="f4")(a)


@everywhere
def test_helpers_and_half_types(backend, rng):
    a = random(rng, 300, nk.bfloat16)
    got, x = nk.elementwise(lambda x: gelu(x) * x)(a), wide(a)
    assert got.dtype == nk.bfloat16
    assert_close(got, x * x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 4e-3)


@everywhere
def test_numpy_functions_and_nested_ones(backend):
    def mixed(x):
        def shifted(y):
            return y + 0.5

        return np.where(x > 1, np.sqrt(np.abs(x)), np.clip(np.sign(x) * np.square(shifted(x)), -1, 1))

    assert_same(nk.elementwise(mixed)(np.array([-3, 0, 0.25, 9], "f4")), np.array([-1, 0, 0.5625, 3], "f4"))


def test_a_complex_zero_divisor_spoils_only_its_own_element(backend):
    out = nk.zeros(2, "c8")
    got = nk.asnumpy(nk.elementwise(lambda z: 1 / z)(np.array([0, 2j], "c8"), out=out))
    assert np.isnan(got[0]) and got[1] == -0.5j


def test_literals_do_not_bring_in_float64():
    (binary,) = compiled(hardware.H100, gelu, np.empty(1000, "f4"))
    assert not float64_arithmetic(binary)
    assert "ld.global.v4" in binary.ptx and "st.global.v4" in binary.ptx


@everywhere
def test_a_changed_constant_is_seen(backend, monkeypatch):
    offset, table = 1, np.array([10])

    def helper(x):
        return x * GAIN

    op, looked_up = nk.elementwise(lambda x: helper(x) + offset), nk.elementwise(lambda x: table[x])
    assert op(np.array([3]))[0] == 7
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert op(np.array([3]))[0] == 16
    offset = 2
    assert op(np.array([3]))[0] == 17
    assert looked_up([0])[0] == 10
    table[0] = 11
    assert looked_up([0])[0] == 11


@everywhere
def test_errors_point_at_the_line(backend):
    @nk.elementwise
    def broken(x):
        return x.nothing

    with pytest.raises(nk.CompileError, match=r"test_elementwise\.py.*\n +return x\.nothing") as caught:
        broken([1.0])
    assert len(str(caught.value).splitlines()) <= 5
    with pytest.raises(nk.CompileError, match="expected a number"):
        nk.elementwise(lambda x: x if x > 0 else None)([1.0])

    def strict(x):
        if x < 0:
            raise ValueError
        return x

    with pytest.raises(nk.CompileError, match="raise ValueError\nA GPU cannot report"):
        nk.elementwise(lambda x: strict(x))([1.0])

    def guarded(x):
        try:
            return 1 / x
        except Exception:
            return 0

    with pytest.raises(nk.CompileError, match="`try` and `with` are not available"):
        nk.elementwise(guarded)([1.0])
    table = nk.zeros(3)
    with pytest.raises(TypeError, match="expected it as an argument"):
        nk.elementwise(lambda x: x + table[0])([1.0])
    with pytest.raises(TypeError, match="plain parameters"):
        nk.elementwise(lambda *x: 0)


@pytest.mark.targets("numpy", gpu=False)
def test_a_name_that_is_defined_after_a_failed_call(backend, monkeypatch):
    op = nk.elementwise(lambda x: x * LATER)  # noqa: F821
    with pytest.raises(nk.CompileError, match="LATER"):
        op([1])
    for value in (2, 0.5):
        monkeypatch.setitem(globals(), "LATER", value)
        assert op([1])[0] == value


@pytest.mark.targets("numpy", gpu=False)
def test_the_numpy_back_end_needs_no_cuda_compiler(backend, monkeypatch, tmp_path):
    def missing():
        raise RuntimeError("no NVVM")

    monkeypatch.setattr(startup.nvvm, "NVVM", missing)
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    positive, root = nk.elementwise(lambda x: (x > 0, math.sqrt(x)))([4])
    assert_same(positive, np.array([True]))
    assert_same(root, np.array([2.0]))


SCRIPT = """
import sys, numpy as np, numbakern as nk
def double(i, x):
    x[i] *= 2
x = nk.elementwise(lambda x: x + 1)(np.ones(2))
nk.parallel_for(2, double, x)
print(x, "numba" in sys.modules)
"""


@pytest.mark.parametrize("name", ["numpy", "emulator:sm_80"])
def test_a_warm_start_needs_no_compiler(tmp_path, name):
    environment = os.environ | {"NUMBAKERN_BACKEND": name, "NUMBAKERN_CACHE_DIR": str(tmp_path)}
    printed = [subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True) for _ in range(2)]
    assert printed == ["[4. 4.] True\n", "[4. 4.] False\n"]


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize(
    "views", [lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x, x.T), lambda x: (x, x[:1])]
)
def test_out_may_be_any_view_of_an_argument(backend, views):
    want = np.arange(1600, dtype=np.float32).reshape(40, 40)
    x = nk.asarray(want.copy())
    (out, source), (expected, values) = views(x), views(want)
    nk.elementwise(lambda a, b: a + 2 * b)(out, source, out=out)
    expected += 2 * values
    np.testing.assert_array_equal(nk.asnumpy(x), want)

"""Floating-point instructions, against exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.emulator.harness import apply, needs

pytestmark = pytest.mark.usefixtures("backend")

COUNT = 256
FORMATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
MODES = ["rn", "rz", "rm", "rp"]
EXACT = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}
WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, kind, mode="rn"):
    """The value of format `kind` that a fraction rounds to."""
    limits = ml_dtypes.finfo(FORMATS[kind])
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, int(limits.minexp)) - int(limits.nmant))
    value = WHOLE[mode](exact / spacing) * spacing
    if abs(value) <= Fraction(float(limits.max)):
        return float(value)
    overflows = mode in ("rn", "rp" if exact > 0 else "rm")
    return (math.inf if overflows else float(limits.max)) * (1 if exact > 0 else -1)


def values(kind, seed):
    """Nonzero values: half of ordinary size, and half from the whole range of the format."""
    random, limits = np.random.default_rng(seed), ml_dtypes.finfo(FORMATS[kind])
    exponents = random.integers(limits.minexp - limits.nmant + 1, limits.maxexp - 1, COUNT)
    exponents[: COUNT // 2] = random.integers(-3, 4, COUNT // 2)
    return np.ldexp(random.uniform(1, 2, COUNT) * random.choice([-1, 1], COUNT), exponents).astype(FORMATS[kind])


def exactly(function, kind, mode, *operands):
    rows = zip(*(array.astype(np.float64).tolist() for array in operands), strict=True)
    return [rounded(function(*map(Fraction, row)), kind, mode) for row in rows]


def tiled(numbers, dtype):
    return np.resize(np.array(numbers, dtype), 32)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["f32", "f64"])
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_is_correctly_rounded(name, kind, mode):
    operands = [values(kind, seed) for seed in range(3 if name == "fma" else 2)]
    if name == "fma":  # leave only the product's rounding error
        operands[2][:32] = -operands[0][:32] * operands[1][:32]
    got = apply(f"{name}.{mode}.{kind}", FORMATS[kind], *operands)
    assert got.tolist() == exactly(EXACT[name], kind, mode, *operands)


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_fma_rounds_once(kind):
    """The product falls just short of a tie, by less than a wider format can hold."""
    step = float(np.finfo(FORMATS[kind]).eps)
    a, b, c = (tiled([x], FORMATS[kind]) for x in ((1 + step) * step / 2, 1 - step, 1 + step))
    assert_array_equal(apply(f"fma.rn.{kind}", FORMATS[kind], a, b, c), c)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["add", "mul", "fma"])
def test_packed_halves(name, kind):
    if kind == "bf16":
        needs(8 if name == "fma" else 9)
    operands = [values(kind, seed) for seed in range(3 if name == "fma" else 2)]
    got = apply(f"{name}.rn.{kind}x2", np.uint32, *(array.view(np.uint32) for array in operands))
    assert got.view(FORMATS[kind]).astype(np.float64).tolist() == exactly(EXACT[name], kind, "rn", *operands)


@pytest.mark.parametrize(
    ("opcode", "function", "tolerance"),
    [
        ("ex2.approx.ftz.f32", np.exp2, 1e-6),
        ("lg2.approx.f32", np.log2, 1e-6),
        ("rcp.approx.ftz.f32", np.reciprocal, 1e-6),
        ("rsqrt.approx.f32", lambda x: x**-0.5, 1e-6),
        ("sqrt.approx.f32", np.sqrt, 1e-6),
        ("sqrt.rn.f32", np.sqrt, 6e-8),
        ("sin.approx.f32", np.sin, 2e-6),
        ("cos.approx.f32", np.cos, 2e-6),
        ("tanh.approx.f32", np.tanh, 1e-3),
    ],
)
def test_approximations(opcode, function, tolerance):
    x = np.linspace(0.01, 3, COUNT, dtype=np.float32)
    assert_allclose(apply(opcode, np.float32, x), function(x.astype(np.float64)), tolerance, tolerance)


def test_flushing_and_saturation():
    x, ones = tiled([1e-40, -1e-40, 0.5, 2, -3, np.nan], np.float32), tiled([1], np.float32)
    assert_array_equal(apply("mul.ftz.f32", np.float32, x, ones)[:6], [0, 0, 0.5, 2, -3, np.nan])
    assert_array_equal(apply("mul.sat.f32", np.float32, x, ones)[:6], [x[0], 0, 0.5, 1, 0, 0])


def test_minimum_and_maximum_skip_nan_and_order_zeros():
    a, b = tiled([np.nan, 1, 0.0, -0.0, 2], np.float32), tiled([3, np.nan, -0.0, 0.0, -5], np.float32)
    assert apply("max.f32", np.float32, a, b).tobytes() == tiled([3, 1, 0.0, 0.0, 2], np.float32).tobytes()
    assert apply("min.f32", np.float32, a, b).tobytes() == tiled([3, 1, -0.0, -0.0, -5], np.float32).tobytes()
    needs(8)
    assert_array_equal(apply("max.NaN.f32", np.float32, a, b)[:5], [np.nan, np.nan, 0, 0, 2])


@pytest.mark.parametrize(
    ("test", "expected"), {"ne": "1010", "neu": "1011", "lt": "1000", "geu": "0111", "num": "1110"}.items()
)
def test_comparisons_with_nan(test, expected):
    a, text = (
        tiled([0, 1, 2, np.nan], np.float32),
        f"setp.{test}.f32 %p0, {{1}}, 0f3F800000; selp.u32 {{0}}, 1, 0, %p0;",
    )
    assert "".join(map(str, apply(text, np.uint32, a)[:4])) == expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("result", "source"), [("f32", "f64"), ("f16", "f32"), ("f16", "f64"), ("bf16", "f32")])
def test_narrowing(result, source, mode):
    if result == "bf16":
        needs(8 if mode in ("rn", "rz") else 9)
    x = values(source, 0)
    got = apply(f"cvt.{mode}.{result}.{source}", FORMATS[result], x)
    assert got.astype(np.float64).tolist() == exactly(lambda a: a, result, mode, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("result", "source", "dtype"), [("f32", "s32", "i4"), ("f32", "s64", "i8"), ("f64", "u64", "u8")]
)
def test_integers_to_floats(result, source, dtype, mode):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, COUNT, dtype)
    got = apply(f"cvt.{mode}.{result}.{source}", FORMATS[result], x)
    assert got.tolist() == [rounded(Fraction(value), result, mode) for value in x.tolist()]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("result", "dtype"), [("s32", "i4"), ("u32", "u4"), ("s64", "i8"), ("u64", "u8")])
def test_floats_to_integers_saturate(result, dtype, mode):
    x, limits = values("f32", 0), np.iinfo(dtype)
    x[:8] = [0.5, 1.5, 2.5, -0.5, 2**31, 2**32, 2**63, 1.5 * 2**63]
    expected = [max(limits.min, min(WHOLE[mode](value), limits.max)) for value in x.tolist()]
    assert apply(f"cvt.{mode}i.{result}.f32", dtype, x).tolist() == expected


def test_nan_becomes_integer_zero():
    assert not apply("cvt.rzi.s32.f32", np.int32, tiled([np.nan], np.float32)).any()


@pytest.mark.parametrize("kind", ["f16", "bf16", "e4m3", "e5m2"])
def test_a_pair_has_its_first_operand_on_top(kind):
    small = kind[0] == "e"
    needs(8, 9 if small else 0)
    high, low = values("f32", 0), values("f32", 1)
    got = apply(f"cvt.rn.satfinite.{kind}x2.f32", np.uint16 if small else np.uint32, high, low).view(FORMATS[kind])
    largest = float(ml_dtypes.finfo(FORMATS[kind]).max)
    both = np.stack([low, high], axis=1).reshape(-1).clip(-largest, largest)
    assert got.astype(np.float64).tolist() == exactly(lambda a: a, kind, "rn", both)


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_every_fp8_widens(kind):
    needs(8, 9)
    codes = np.arange(256, dtype=np.uint8)
    got = apply(f"cvt.rn.f16x2.{kind}x2", np.uint32, codes.view(np.uint16)).view(np.float16)
    assert_array_equal(got.astype(np.float32), codes.view(FORMATS[kind]).astype(np.float32))


def test_tf32_rounds_ties_away():
    needs(8)
    x = tiled([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 1 + 3 * 2**-12], np.float32)
    got = (apply("cvt.rna.tf32.f32", np.uint32, x) >> 13 << 13).view(np.float32)
    assert got[:4].tolist() == [1 + 2**-10, -1 - 2**-10, 1, 1 + 2**-10]

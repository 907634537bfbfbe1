"""Random functions mean what Python says they mean, bit for bit, on every back end.

A function grows one line at a time. Python runs each line on every input, and the line stays if it raises nothing,
has one type, and fits 64 bits. So one compile checks a hundred expressions.
"""

import math
import random
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.support.strategies import seeded

INPUTS = 24
OPERATORS = ["+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^", "<", "<=", "==", "!=", ">"]
NUMPY_TYPES = ["int8", "uint8", "int16", "uint32", "int32", "int64", "uint64", "float32", "float64", "bool_"]
LITERALS = ["0", "1", "2", "3", "(-1)", "(-7)", "31", "255", "65536", "0xFFFFFFFF", "0.5", "(-2.5)", "0.1", "True"]
MIXING = [
    *(f"{{a}} {symbol} {{b}}" for symbol in OPERATORS * 2),
    *(f"np.{name}({{a}})" for name in NUMPY_TYPES),
    *(f"{name}({{a}})" for name in ("-", "abs", "not ", "int", "bool", "round", "math.floor", "math.ceil")),
    "int({a}) ** 3",
    "~int({a})",
    "int({a}) ** (int({b}) & 7)",
    "1.5 * 2 ** (int({a}) % 9 - 4)",
    "(int({a}) * 6364136223846793005 + 1) & 0xFFFFFFFFFFFF",
    "round({a}, 1)",
    "round({a}, -1)",
    "divmod({a}, {b})[1]",
    "{a} < {b} <= {c}",
    "math.sqrt(float(abs(int({a}))))",
    "math.gcd(int({a}), int({b}))",
    "int({a}).bit_length()",
    "sum(({a} > 0, {b} > 0, {c} > 0))",
    "collatz(int({a}))",
    "horner(int({a}) % 5, int({b}) % 100)",
]
CHOOSING = [
    "max({a}, {b})",
    "min({a}, {b}, {c})",
    "{a} and {b}",
    "{a} or {b}",
    "{a} if {any} else {b}",
    "({a}, {b}, {c})[int({any}) % 3 - 1]",
]


def collatz(n):
    n, steps = n % 50, 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def horner(count, x):
    total = 0
    for k in range(count, -1, -1):
        if k == 2:
            continue
        total = total * x - k
    return total


SCOPE = {"math": math, "np": np, "collatz": collatz, "horner": horner}


def draw_inputs(rng):
    arrays = {}
    for dtype in ("i1", "u1", "i4", "u4", "i8"):
        limits = np.iinfo(dtype)
        edges = [limits.min, limits.max, 0, 1, 2, max(limits.min, -1)]
        arrays[dtype] = rng.choices(edges, k=6) + [rng.randint(max(limits.min, -99), 99) for _ in range(INPUTS - 6)]
    arrays["i2"] = [rng.randint(1, 12) for _ in range(INPUTS)]
    arrays["f8"] = [0.0, -0.0, 0.5, 2.5, -1.5, 0.25] + [rng.uniform(-99, 99) for _ in range(INPUTS - 6)]
    for values in arrays.values():
        rng.shuffle(values)
    return {f"x_{dtype}": np.array(values, dtype) for dtype, values in arrays.items()}


def run_in_python(expression, rows):
    """The line's value for each input, or None if it does not stay."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(divide="ignore", over="ignore", invalid="raise"):
            values = [eval(expression, SCOPE, row) for row in rows]
    except (ArithmeticError, ValueError, TypeError):
        return None
    too_long = any(
        math.isfinite(value) and not -(2**63) <= int(value) < 2**63 for value in values if type(value) is not np.uint64
    )
    return None if too_long or len(set(map(type, values))) > 1 else values


def grow(rng, arrays, count):
    """The lines of a function, and the values of each."""
    rows = [{name: array[i].item() for name, array in arrays.items()} for i in range(INPUTS)]
    for row in rows:
        row["special"] = rng.choice([math.nan, math.inf, -math.inf, 1.0, -0.0])
    arrays["special"] = np.array([row["special"] for row in rows])
    lines = []
    while len(lines) < count:
        names = list(rows[0])
        if rng.random() < 0.2:
            kind = type(rows[0][rng.choice(names)])
            form, pool = rng.choice(CHOOSING), [name for name in names if type(rows[0][name]) is kind]
        else:
            form, pool = rng.choice(MIXING), names + LITERALS
        chosen = dict(zip("abc", rng.choices(pool, k=3), strict=True)) | {"any": rng.choice(names)}
        used = [rows[0].get(name) for key, name in chosen.items() if f"{{{key}}}" in form]
        if any(symbol in form for symbol in ("<<", "round(")) and not is_modest(form, chosen, rows):
            continue
        # An argument's float is a float64, where Python's own is weak.
        if any(isinstance(x, np.generic) and x.dtype != "f8" for x in used) and float in map(type, used):
            continue
        values = run_in_python(expression := form.format(**chosen), rows)
        if values is not None:
            for row, value in zip(rows, values, strict=True):
                row[f"v{len(lines)}"] = value
            lines.append((expression, values))
    return lines


def is_modest(form, chosen, rows):
    """A long shift would fill Python's memory, and NumPy rounds its integers through floats."""
    return all(abs(eval(f"float({chosen['b' if '<<' in form else 'a']})", {}, row)) < 2**12 for row in rows)


def check(seed, count):
    rng = random.Random(seed)
    arrays = draw_inputs(rng)
    lines = grow(rng, arrays, count)
    source = [f"def body(i, integers, floats, {', '.join(f'all_{name}' for name in arrays)}):"]
    source += [f"{name} = {'int' * (array.dtype.kind != 'f')}(all_{name}[i])" for name, array in arrays.items()]
    for k, (expression, values) in enumerate(lines):
        floating = isinstance(values[0], float | np.floating)
        source += [
            f"v{k} = {expression}",
            f"floats[{k}, i] = v{k}" if floating else f"integers[{k}, i] = np.int64(v{k})",
        ]
    exec("\n    ".join(source), scope := dict(SCOPE))
    integers, floats = np.zeros((count, INPUTS), "i8"), np.zeros((count, INPUTS))
    nk.parallel_for(INPUTS, scope["body"], integers, floats, *arrays.values())
    for k, (expression, values) in enumerate(lines):
        want = np.array(values)
        got, want = (floats[k], want.astype("f8")) if want.dtype.kind == "f" else (integers[k], want.astype("i8"))
        earlier = "\n".join(f"v{j} = {line}  # {type(own[0]).__name__}" for j, (line, own) in enumerate(lines[:k]))
        assert list(map(repr, got.tolist())) == list(map(repr, want.tolist())), f"{earlier}\nv{k} = {expression}"


@pytest.mark.targets("numpy", "sm_90")
@seeded(2)
@given(seed=st.integers(0, 2**32))
def test_random_functions(backend, seed):
    check(seed, 80)


@pytest.mark.exhaustive
@pytest.mark.targets("numpy", "sm_75", "sm_90")
@pytest.mark.parametrize("seed", range(1, 21))
def test_more_random_functions(backend, seed):
    check(seed, 120)

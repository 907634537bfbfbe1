"""Every op, with the means to make a valid call of any size. The tests beside this file run over all of them.

An array is described by its axes, a letter each. Entries along B are independent of each other, as are those along H.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from numbakern.arrays.operators import UFUNCS
from numbakern.arrays.reductions.op import reduce
from tests.support.checks import epsilon, wide

SIZES = {"B": 3, "H": 2, "T": 21, "S": 26, "D": 32, "E": 32, "K": 4, "P": 5, "Z": 8, "W": 4}
"""Batch, heads, tokens, keys, two widths, taps or picks; pages, their size, and those of one sequence."""
FLOATS = tuple(map(np.dtype, (np.float16, nk.bfloat16, np.float32, np.float64)))


def sized(**changes):
    sizes = SIZES | changes
    return sizes | {
        "R": sizes["D"] // 2,
        "F": 2 * sizes["D"],
        "N": sizes["B"] * sizes["T"],
        "M": sizes["B"] + 1,
        "1": 1,
    }


def normal(rng, shape, sizes):
    return rng.standard_normal(shape)


def unit(rng, shape, sizes):
    """Rows of length 1, so that products stay about 1 and the delta rules are stable."""
    values = rng.standard_normal(shape)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def between(low, high):
    return lambda rng, shape, sizes: rng.uniform(low, high, shape)


def below(limit):
    """Indices. `limit` is a function of the sizes."""
    return lambda rng, shape, sizes: rng.integers(max(limit(sizes), 1), size=shape, dtype=np.int32)


def codes(rng, shape, sizes):
    return rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)


def borders(rng, shape, sizes):
    return np.arange(shape[0], dtype=np.int32) * np.int32(sizes["T"])


class Arg(NamedTuple):
    axes: str
    draw: Callable[..., Any] = normal
    gate: bool = False
    """Whether models keep it in float32 beside half types."""
    optional: bool = False


@dataclass
class Op:
    name: str
    result: str
    """The axes of the first result."""
    arrays: dict[str, Arg]
    options: dict[str, list[Any]] = field(default_factory=dict)
    """Values for other keywords. The first of each is the usual one."""
    function: Any = None
    """It takes the arrays and options by keyword. By default it is the public function."""
    least: dict[str, int] = field(default_factory=dict)
    """Sizes below which a call is an error."""
    finest: Any = np.float64
    """The precision that it is defined in, for float64 input."""

    def __post_init__(self):
        self.function = self.function or getattr(nk, self.name)
        self.first, self.axes = next(iter(self.arrays)), {axis for arg in self.arrays.values() for axis in arg.axes}
        self.keeps_state = "initial_state" in inspect.signature(self.function).parameters

    def __repr__(self):
        return self.name

    def inputs(self, dtype, seed=0, **changes):
        rng, sizes, arrays = np.random.default_rng(seed), sized(**changes), {}
        for name, arg in self.arrays.items():
            values = arg.draw(rng, tuple(sizes[axis] for axis in arg.axes), sizes)
            held = np.float32 if arg.gate and dtype != np.float64 else dtype
            arrays[name] = values.astype(held) if values.dtype == np.float64 else values
        return arrays

    def __call__(self, arrays, **keywords):
        return self.function(**arrays, **{name: values[0] for name, values in self.options.items()} | keywords)

    def oracle(self, arrays, **keywords):
        """The definition, in float64."""
        with nk.options(backend="numpy"):
            exact = {name: mapped(nk.asnumpy if name == "scales" else _widened, x) for name, x in arrays.items()}
            return self(exact, **keywords)

    def assert_close(self, got, want, dtype):
        """Within the rounding of `dtype`. A few elements may all have cancelled, so their scale is at least 1."""
        bound = max(epsilon(dtype), epsilon(self.finest)) * (2 if np.dtype(dtype).itemsize == 2 else 16)
        smallest = float(ml_dtypes.finfo(dtype).tiny)
        for ours, exact in zip(leaves(got), leaves(want), strict=True):
            assert ours.shape == exact.shape
            if exact.dtype.kind in "biu":
                np.testing.assert_array_equal(nk.asnumpy(ours), nk.asnumpy(exact))
                continue
            ours, exact = wide(ours), wide(exact)
            finite = np.isfinite(exact)
            np.testing.assert_array_equal(ours[~finite], exact[~finite])
            error, exact = np.abs(ours[finite] - exact[finite]), exact[finite]
            if exact.size:
                scale = max(np.sqrt(np.mean(exact**2)), float(exact.size < 256), smallest)
                assert np.sqrt(np.mean(error**2)) <= bound * scale
                assert (error <= bound * (10 * scale + np.abs(exact))).all(), error.max()


def _widened(x):
    return wide(x) if x.dtype in FLOATS else nk.asnumpy(x)


def leaves(tree):
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, tuple) else [tree]


def mapped(function, tree):
    if not isinstance(tree, tuple):
        return function(tree)
    branches = [mapped(function, branch) for branch in tree]
    return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)


def resident(arrays):
    return {name: mapped(nk.asarray, x) for name, x in arrays.items()}


def same_bits(got, want):
    def bits(tree):
        return [(x.shape, x.dtype, x.tobytes()) for x in map(nk.asnumpy, leaves(tree))]

    return bits(got) == bits(want)


def _appended(k_cache, v_cache, **keywords):
    q = nk.append_kv(k_cache, v_cache, **keywords)
    return (k_cache, v_cache) if q is None else (k_cache, v_cache, q)


def _quantized(x, out=None, **keywords):
    result = nk.quantize(x, "int8", out=out and nk.QuantizedArray("int8", out[0].shape, *out), **keywords)
    return out or (result.codes, result.scales)


def _dequantized(codes, scales, **keywords):
    return nk.dequantize(nk.QuantizedArray("int8", getattr(codes, "shape", (1,)), codes, scales), **keywords)


def _contracted(x, y, **keywords):
    return nk.einsum("btd,bed->bte", x, y, **keywords)


def _cauchy(distance, width):
    return width / (width + distance)


def _larger(earlier, later):
    return earlier if earlier > later else later


@nk.elementwise
def _blend(x, y):
    return 0.5 * x + y * y


def _gate(axes, low, high, optional=False):
    return Arg(axes, between(low, high), gate=True, optional=optional)


BOTH = [False, True]
X, AXES = {"x": Arg("BTD")}, {"axis": [2, 1]}
TERMS = {"bias": Arg("E", optional=True), "residual": Arg("BTE", optional=True)}
NORM = X | {"weight": Arg("D", optional=True), "residual": Arg("BTD", optional=True)}
SCANNING = {"axis": [1, 2], "reverse": BOTH, "exclusive": BOTH}
SCORING = {"causal": [True, False], "window": [None, (3, 1)], "softcap": [None, 2.0], "return_lse": BOTH}
STATE = {"return_state": [True, False]}
QKV = {"q": Arg("BTHD"), "k": Arg("BTHD", unit), "v": Arg("BTHE")}
WIDE_KEYS = {"q": Arg("BTHD", between(0, 0.4)), "v": Arg("BTHE")}
HEADED = {"x": Arg("BTHE"), "dt": _gate("BTH", 0.05, 0.5), "A": _gate("H", -2, -0.2)}
HEADED |= {"B": Arg("BTHD", unit), "C": Arg("BTHD"), "D": _gate("H", -1, 1, True), "z": Arg("BTHE", optional=True)}
PICKS = below(lambda sizes: sizes["D"])

# fmt: off
OPS = [
    Op("matmul", "BTE", {"a": Arg("BTD", unit), "b": Arg("BDE")}),
    Op("addmm", "BTE", {"c": Arg("BTE"), "a": Arg("BTD", unit), "b": Arg("BDE")}, {"alpha": [1, -0.5], "beta": [2, 0]}),
    Op("linear", "BTE", X | {"weight": Arg("ED", unit)} | TERMS, {"activation": ["gelu", None, "relu", "silu"]}),
    Op("gated_linear", "BTD",
       {"x": Arg("BTE"), "weight": Arg("FE", unit), "bias": Arg("F", optional=True),
        "residual": Arg("BTD", optional=True)},
       {"activation": ["silu", None]}, function=functools.partial(nk.linear, gated=True)),
    Op("rms_norm_linear", "BTE", X | {"norm_weight": Arg("D"), "weight": Arg("ED", unit)} | TERMS,
       {"activation": [None, "silu"]}),
    Op("einsum", "BTE", X | {"y": Arg("BED", unit)}, function=_contracted),
    Op("bitlinear", "BTE", X | {"weight": Arg("ED", unit)} | TERMS, {"weight_format": ["ternary", "binary", "int8"]},
       finest=np.float32),
    Op("route", "BTK", {"logits": Arg("BTD")},
       {"k": [SIZES["K"], 1], "scoring": ["softmax", "sigmoid"], "normalize": [True, False]}, least={"D": SIZES["K"]}),
    Op("grouped_linear", "NE",
       {"x": Arg("ND"), "weight": Arg("BED", unit), "offsets": Arg("M", borders), "bias": Arg("BE", optional=True)},
       {"activation": ["silu", None]}),
    Op("moe", "BTE",
       {"x": Arg("BTE"), "gate_up": Arg("PFE", unit), "down": Arg("PED", unit), "weights": _gate("BTK", 0, 1),
        "experts": Arg("BTK", below(lambda sizes: sizes["P"]))}, {"activation": ["silu", "gelu"]}, least={"P": 1}),
    Op("cdist", "TS", {"x": Arg("TD"), "y": Arg("SD")}, {"metric": ["euclidean", "cosine", "dot"]}),
    Op("nearest", "TK", {"x": Arg("TD"), "y": Arg("SD")}, {"k": [SIZES["K"], 1], "metric": ["euclidean", "dot"]},
       least={"S": SIZES["K"]}),
    Op("kernel_sum", "TE", {"x": Arg("TD"), "y": Arg("SD"), "weights": Arg("SE")}, {"f": [_cauchy], "args": [(8.0,)]}),

    Op("scaled_dot_product_attention", "BHTE",
       {"q": Arg("BHTD"), "k": Arg("BHSD"), "v": Arg("BHSE"), "sinks": Arg("H", optional=True),
        "kv_lengths": Arg("B", below(lambda sizes: sizes["S"] + 1), optional=True)}, SCORING),
    Op("varlen_attention", "NHE",
       {"q": Arg("NHD"), "k": Arg("NHD"), "v": Arg("NHE"),
        "cu_seqlens_q": Arg("M", borders), "cu_seqlens_k": Arg("M", borders), "sinks": Arg("H", optional=True)},
       SCORING),
    Op("paged_attention", "NHE",
       {"q": Arg("NHD"), "k_pages": Arg("PZHD", codes), "v_pages": Arg("PZHE", codes),
        "page_table": Arg("BW", below(lambda sizes: sizes["P"])),
        "kv_lengths": Arg("B", below(lambda sizes: sizes["W"] * sizes["Z"] + 1)), "cu_seqlens_q": Arg("M", borders),
        "k_scale": _gate("H", 0.5, 1, True), "v_scale": _gate("H", 0.5, 2, True)}, SCORING),
    Op("paged_attention", "BHTE",
       {"q": Arg("BHTD"), "k_pages": Arg("PZHD"), "v_pages": Arg("PZHE"),
        "page_table": Arg("BW", below(lambda sizes: sizes["P"])),
        "kv_lengths": Arg("B", below(lambda sizes: sizes["W"] * sizes["Z"] + 1))}, SCORING),
    Op("mla_attention", "BHTK",
       {"q": Arg("BHTD"), "pages": Arg("PZD"), "page_table": Arg("BW", below(lambda sizes: sizes["P"])),
        "kv_lengths": Arg("B", below(lambda sizes: sizes["W"] * sizes["Z"] + 1)), "sinks": Arg("H", optional=True)},
       {"scale": [0.2], "value_size": [SIZES["K"]], "causal": [True, False], "return_lse": BOTH},
       least={"D": SIZES["K"]}),
    Op("append_kv", "BHSD",
       {"k_cache": Arg("BHSD"), "v_cache": Arg("BHSE"), "k": Arg("BHKD"), "v": Arg("BHKE"),
        "positions": Arg("B", below(lambda sizes: sizes["S"] - sizes["K"] + 1)), "q": Arg("BHKD", optional=True),
        "cos": _gate("SR", -1, 1), "sin": _gate("SR", -1, 1)}, {"interleaved": BOTH}, _appended, least={"S": 4}),
    Op("append_kv", "BHSD",
       {"k_cache": Arg("BHSD"), "v_cache": Arg("BHSE"), "k": Arg("BHKD"), "v": Arg("BHKE"),
        "positions": Arg("B", below(lambda sizes: sizes["S"] - sizes["K"] + 1))}, function=_appended, least={"S": 4}),
    Op("rope", "BHTD",
       {"x": Arg("BHTD"), "cos": _gate("SR", -1, 1), "sin": _gate("SR", -1, 1),
        "positions": Arg("BT", below(lambda sizes: sizes["S"]))}, {"interleaved": BOTH}),

    *(Op(name, "BTD", X, SCANNING) for name in ("cumsum", "cummax", "cummin", "logcumsumexp")),
    Op("cumprod", "BTD", {"x": Arg("BTD", between(0.9, 1.1))}, SCANNING),
    Op("associative_scan", "BTD", X, {"combine": [_larger], "axis": [1, 2], "reverse": BOTH}),
    Op("linear_recurrence", "BTD", {"a": Arg("BTD", between(-0.9, 0.9)), "b": Arg("BTD")},
       {"axis": [1], "reverse": BOTH} | STATE),
    Op("causal_conv1d", "BTD", X | {"weight": Arg("DK", unit), "bias": Arg("D", optional=True)},
       {"activation": ["silu", None]} | STATE),
    Op("mamba1_scan", "BTE",
       {"x": Arg("BTE"), "dt": Arg("BTE", between(0.05, 0.5)), "A": _gate("ED", -2, -0.2), "B": Arg("BTD", unit),
        "C": Arg("BTD"), "D": _gate("E", -1, 1, True), "z": Arg("BTE", optional=True)}, {"dt_softplus": BOTH} | STATE),
    Op("mamba2_scan", "BTHE", HEADED, {"dt_softplus": BOTH, "dt_limit": [None, (0.1, 0.8)]} | STATE),
    Op("mamba3_scan", "BTHE", HEADED | {"trapezoid": _gate("BTH", 0, 1), "angles": _gate("BTHR", 0.01, 0.1)}, STATE),
    Op("linear_attention", "BTHE", QKV | {"log_decay": _gate("BTH", -1, 0, True)}, {"scale": [None, 1.0]} | STATE),
    Op("gated_delta_rule", "BTHE", QKV | {"log_decay": _gate("BTH", -1, 0), "beta": _gate("BTH", 0, 1)},
       {"normalize_qk": BOTH} | STATE),
    Op("kimi_delta_attention", "BTHE", QKV | {"log_decay": _gate("BTHD", -1, 0), "beta": _gate("BTH", 0, 1)},
       {"normalize_qk": BOTH} | STATE, function=nk.gated_delta_rule),
    Op("rwkv7", "BTHD",
       {"r": Arg("BTHD"), "log_decay": _gate("BTHD", -1, -0.5), "k": Arg("BTHD", unit), "v": Arg("BTHD"),
        "a": Arg("BTHD", unit), "b": Arg("BTHD", lambda *given: 0.3 * unit(*given))}, STATE),
    Op("recurrent_attention", "BTHE", WIDE_KEYS | {"decay": _gate("H", 0.5, 1, True)}, STATE),
    Op("dense_causal_attention", "BTHE", WIDE_KEYS | {"decay": _gate("H", 0.5, 1, True)}),
    Op("rwkv8", "BTHE", WIDE_KEYS | {"decay": _gate("HD", 0.5, 1)}, STATE),

    Op("quantize", "BTD", X, function=_quantized, finest=np.float32),
    Op("dequantize", "BTD",
       {"codes": Arg("BTD", lambda rng, shape, sizes: rng.integers(-127, 128, shape, np.int8)),
        "scales": Arg("BT1", lambda rng, shape, sizes: rng.random(shape, np.float32) / 64)},
       function=_dequantized, finest=np.float32),

    Op("rms_norm", "BTD", NORM, {"return_sum": BOTH}),
    Op("gated_rms_norm", "BTF", {"x": Arg("BTF"), "weight": Arg("F"), "gate": Arg("BTF")},
       {"gate_first": BOTH, "group_size": [None, 2]}, nk.rms_norm),
    Op("layer_norm", "BTD", NORM | {"bias": Arg("D", optional=True)}, {"return_sum": BOTH}),
    *(Op(name, "BTD", X, AXES) for name in ("softmax", "log_softmax", "normalize")),
    *(Op(name, "BTD", X) for name in ("relu", "silu")),
    Op("gelu", "BTD", X, {"approximate": ["none", "tanh"]}),
    *(Op(name, "BTD", {"x": Arg("BTF")}, {"reverse": BOTH}) for name in ("silu_and_mul", "gelu_and_mul")),

    *(Op(name, "BT", X, AXES | {"keepdims": BOTH}) for name in ("sum", "mean", "max", "min", "argmax", "argmin")),
    *(Op(name, "BT", X, AXES | {"keepdims": BOTH}, functools.partial(reduce, name)) for name in ("nanstd", "norm")),
    Op("sample", "B", {"logits": Arg("BD"), "uniform": _gate("B", 0, 1), "top_p": _gate("B", 0.5, 1, True)},
       {"top_k": [9, None], "temperature": [0.8, 0], "min_p": [None, 0.1]}),
    Op("topk", "BTK", X, {"k": [SIZES["K"], 1], "largest": [True, False]}, least={"D": SIZES["K"]}),
    *(Op(name, "BTD", X, AXES | {"descending": BOTH}) for name in ("sort", "argsort")),
    Op("segment_sum", "PD", {"x": Arg("TD"), "segment_ids": Arg("T", below(lambda sizes: SIZES["P"]))},
       {"count": [SIZES["P"]]}),
    Op("take", "BTK", X | {"indices": Arg("K", PICKS)}, {"axis": [2]}),
    Op("take_along_axis", "BTK", X | {"indices": Arg("BTK", PICKS)}),
    Op("where", "BTD", X | {"y": Arg("D"), "condition": Arg("BT1", lambda rng, shape, sizes: rng.random(shape) < 0.5)}),
    Op("hypot", "BTD", {"x1": Arg("BTD"), "x2": Arg("T1")}, function=UFUNCS[np.hypot]),
    Op("concatenate", "BTF", X | {"y": Arg("BTD")}, AXES, lambda x, y, **keywords: nk.concatenate([x, y], **keywords)),
    Op("elementwise", "BTD", X | {"y": Arg("T1")}, function=_blend),
]
# fmt: on

BY_NAME = {op.name: op for op in OPS}


def each_op(wanted=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(wanted, OPS)), ids=repr)


def has_out(op):
    return op.name != "append_kv"

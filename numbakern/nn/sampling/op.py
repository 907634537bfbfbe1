"""`sample`."""

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from numbakern.arrays.sort.params import Order, key_dtype
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.nn.sampling import params, reference
from numbakern.nn.sampling.params import RULES, TEMPERATURE, THREADS, TILE, TOP_K, TOP_P, Rule

if TYPE_CHECKING:
    import numbakern.nn.sampling.radix_select

_SAMPLE = KernelRef("sample", lambda: numbakern.nn.sampling.radix_select.build)
_LARGEST_VOCABULARY = 2**30
_MOST_TILES_ALONE = 32
"""A row of so few tiles gets one block, which needs one launch."""
_TILES_IN_SPLIT = 8
_REGISTERS = 64


@dataclass(frozen=True)
class SampleConfig:
    dtype: dtypes.DType
    vec_size: int
    """The logits in one load."""


@declare(lambda logits: logits[:1], discrete=True)
def sample(
    logits: Any,
    uniform: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Draw a token from each row of `logits`, (B, V), given a random number from 0 to 1 for each, `uniform`, (B,).

    Each setting is a number or a (B,) array. They apply in transformers' order:

    - `temperature` divides the logits. With 0 the result is `argmax`.
    - `top_k` keeps the k largest, and any that tie with the last of them. 0 keeps all.
    - `top_p` keeps the fewest of the likeliest tokens whose probabilities add up to it, and at least one.
    - `min_p` keeps the tokens that are at least that many times as likely as the likeliest.

    The int64 token is the first, in index order, at which the kept tokens' running probability exceeds `uniform`.

    >>> logits = np.log([[0.1, 0.5, 0.1, 0.3]] * 3)
    >>> nk.sample(logits, [0.0, 0.6, 0.7], top_k=2)  # tokens 1 and 3 are left, with 0.625 and 0.375
    array([1, 1, 3])
    """
    given = uniform, temperature, top_k, top_p, min_p
    arrays, constants = zip(*map(_array_or_number, RULES, given), strict=True)
    return _OP(logits, *arrays, out=out, stream=stream, constants=constants)


def _array_or_number(rule: Rule, value: Any) -> tuple[Any, float]:
    """A number is part of the plan, and an array is read by the kernel."""
    if value is None and rule.name not in ("uniform", "temperature"):
        return None, rule.neutral
    if value is None or isinstance(value, bool):
        raise TypeError(f"{rule.name} is {value!r}; expected a number or an array")
    if not isinstance(value, numbers.Real) or rule.name == "uniform":
        return value, math.inf
    if rule.name == "top_k" and not isinstance(value, numbers.Integral):
        raise TypeError(f"top_k is {value!r}; expected an integer")
    if not 0 <= float(value) <= rule.most:
        raise ValueError(f"{rule.name} is {value!r}; expected {rule.expected}")
    return None, float(value)


def _check(logits: View, *arrays: View | None, constants: tuple[float, ...]) -> Spec:
    dtypes.require_dtype("logits", logits.dtype, dtypes.FLOATS)
    if logits.ndim != 2 or not 1 <= logits.shape[1] <= _LARGEST_VOCABULARY:
        raise ValueError(f"logits has shape {logits.shape}; expected (B, V), with V from 1 to {_LARGEST_VOCABULARY}")
    batch = logits.shape[:1]
    for rule, array in zip(RULES, arrays, strict=True):
        if array:
            allowed = dtypes.INTEGERS if rule.name == "top_k" else (*dtypes.FLOATS, *dtypes.INTEGERS)
            dtypes.require_dtype(rule.name, array.dtype, allowed)
            if array.shape not in ((), (1,), batch):
                raise ValueError(f"{rule.name} has shape {array.shape}; expected {batch}, a value for each row")
    return Spec(batch, dtypes.INT64)


def _check_values(logits: Any, *arrays: Any, **_: Any) -> None:
    for rule, array in zip(RULES, arrays, strict=True):
        if isinstance(array, np.ndarray):
            values = np.broadcast_to(array, logits.shape[:1]).astype(np.float64)
            if (bad := np.flatnonzero(~((values >= 0) & (values <= rule.most)))).size:
                raise ValueError(rule.message.format(value=bad[0]))


def _reference(logits: Any, *arrays: Any, constants: tuple[float, ...]) -> Any:
    return reference.sample(logits, *(c if x is None else x for x, c in zip(arrays, constants, strict=True)))


def _setting(program: Program, batch: int, rule: Rule, array: View | None, number: float) -> params.Setting:
    if array and array.dtype not in params.SETTING_DTYPES:
        array = copies.contiguous(program, array, dtypes.FLOAT64)
    return params.Setting(
        rows=tensor_of(array and array.broadcast_to((batch,)), 1),
        kind=params.SETTING_DTYPES.index(array.dtype) if array else 0,
        number=number,
        fault=program.fault(ValueError, rule.message),
    )


def _lower(program: Program, tokens: View, logits: View, *arrays: View | None, constants: tuple[float, ...]) -> None:
    (batch, vocabulary), dtype, hardware = logits.shape, logits.dtype, program.hardware
    tiles, vec_size = ceil_div(vocabulary, TILE), VECTOR_BYTES // dtype.itemsize
    wave = hardware.multiprocessors * hardware.blocks_per_sm(THREADS, params.LAYOUT.nbytes, _REGISTERS)
    splits = max(min(wave // batch, ceil_div(tiles, _TILES_IN_SPLIT)), 1) if tiles > _MOST_TILES_ALONE else 1
    top_k_rounds, top_p_rounds = (
        params.rounds_of(dtype) * (constants[i] != RULES[i].neutral and constants[TEMPERATURE] != 0)
        for i in (TOP_K, TOP_P)
    )
    rounds, split_rows = top_k_rounds + top_p_rounds, batch * (splits > 1)
    args = params.SampleArguments(
        logits=logits.tensor(),
        tokens=tokens.address,
        settings=params.Settings(
            *(_setting(program, batch, *each) for each in zip(RULES, arrays, constants, strict=True))
        ),
        scratch=params.Scratch(
            tile_max=program.scratch((batch, tiles), key_dtype(dtype)).tensor(1),
            tile_sums=program.scratch((batch, tiles, 2), dtypes.INT64).tensor(1),
            histograms=program.scratch((split_rows, rounds, params.BINS), dtypes.INT64).tensor(2),
            selections=program.scratch((split_rows, rounds + 1, 4), dtypes.INT64).tensor(2),
        ),
        order=Order.of(dtype),
        vocabulary=vocabulary,
        top_weight=params.top_weight(vocabulary),
        splits=splits,
        top_k_rounds=top_k_rounds,
        rounds=rounds,
        no_distribution=program.fault(ValueError, params.NO_DISTRIBUTION),
    )
    config = SampleConfig(dtype, vec_size if logits.vectorizable(vec_size) else 1)
    for first, last in [(step, step) for step in range(-1, rounds + 2)] if splits > 1 else [(-1, rounds + 1)]:
        arguments = Arguments(args=args, first_step=first, last_step=last)
        grid = batch, 1 if first > rounds else splits
        program.launch(_SAMPLE, config, arguments, grid=grid, block=THREADS, shared=params.LAYOUT.nbytes)


_OP = Op(
    "sample",
    ("logits", "uniform", "temperature?", "top_k?", "top_p?", "min_p?"),
    _check,
    _reference,
    _lower,
    check_values=_check_values,
    sees_shapes=True,
)

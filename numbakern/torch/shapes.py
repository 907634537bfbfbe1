"""What an operator returns while it is traced. The op itself says, by running on a device with no memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from numbakern.base import options
from numbakern.base.hardware import A100
from numbakern.runtime import backends
from numbakern.runtime.array import Array, allocate
from numbakern.runtime.stage import Stage
from numbakern.torch.memory import TORCH_DTYPES, device_of, dtype_of
from numbakern.torch.results import Work

Lengths = dict[str, int]
"""A value for each symbolic length, by its expression."""

_STAGE = Stage("torch:tracing", A100, lowers=False)
backends.install(_STAGE)


def _value(length: Any, lengths: Lengths) -> int:
    return length if isinstance(length, int) else lengths[str(length)]


def _symbols(tensors: Sequence[Any]) -> dict[str, Any]:
    given = (length for tensor in tensors if tensor is not None for length in tensor.shape)
    return {str(length): length for length in given if not isinstance(length, int)}


def _hint(length: Any) -> int:
    """The value that a symbolic length has in the call that is being traced. One that depends on data has none."""
    return int(length if length.node.hint is None else length.node.hint)


def rehearse(work: Work, tensors: Sequence[Any], lengths: Lengths | None = None) -> list[Array]:
    """What `work` returns, with no data. It raises what the real call would."""
    if lengths is None:
        lengths = {key: _hint(length) for key, length in _symbols(tensors).items()}

    def array(tensor: Any) -> Array:
        return allocate(_STAGE, tuple(_value(length, lengths) for length in tensor.shape), dtype_of(tensor), 0)

    with options.override(backend=_STAGE.backend, capture=None):
        return work([None if tensor is None else array(tensor) for tensor in tensors])


def empty_like(array: Array, shape: Sequence[Any], tensors: Sequence[Any]) -> Any:
    return torch.empty(shape, dtype=TORCH_DTYPES[array.dtype], device=device_of(tensors))


def infer(work: Work, tensors: Sequence[Any]) -> list[Any]:
    """Tensors with the shapes that `work` gives, in terms of the symbolic lengths of `tensors`.

    Each symbol is given other values in turn, and each length of a result is matched with a formula that holds in all
    these trials. A symbol that the op lets take no other value, or whose effect fits no formula, becomes a constant.
    """
    symbols = _symbols(tensors)
    hints = {key: _hint(length) for key, length in symbols.items()}
    base = rehearse(work, tensors, hints)
    trials = dict(_trials(work, tensors, hints))
    for group in trials:
        for key in group[1:]:
            torch._check(symbols[key] == symbols[group[0]])
    shapes: list[list[Any]] = [[None] * array.ndim for array in base]
    for index, array in enumerate(base):
        for axis, length in enumerate(array.shape):
            seen = [(hints, length)] + [
                (lengths, results[index].shape[axis]) for found in trials.values() for lengths, results in found
            ]
            shapes[index][axis] = next(_fitting(seen, tensors, symbols), None)
            if shapes[index][axis] is None:
                shapes[index][axis] = length
                for group, found in list(trials.items()):
                    if any(results[index].shape[axis] != length for _, results in found):
                        del trials[group]
    for key in symbols.keys() - {key for group in trials for key in group}:
        int(symbols[key])  # which guards on its value
    return [empty_like(array, shape, tensors) for array, shape in zip(base, shapes, strict=True)]


def _trials(work: Work, tensors: Sequence[Any], hints: Lengths) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Each symbol that may change alone, or else with those of the same value, and the results for other values."""
    forms = [(array.ndim, array.dtype) for array in rehearse(work, tensors, hints)]

    def tried(group: tuple[str, ...]) -> list[Any]:
        found, hint = [], hints[group[0]]
        for value in (hint + 1, hint + 2, hint - 1, 2 * hint, 75 * hint, 4099 * hint):
            lengths = hints | dict.fromkeys(group, value)
            try:
                results = rehearse(work, tensors, lengths) if value > 1 else None
            except (ValueError, TypeError):
                continue
            if results is not None and [(array.ndim, array.dtype) for array in results] != forms:
                return []
            found += [(lengths, results)] if results is not None else []
        return found

    bound: dict[int, tuple[str, ...]] = {}
    for key, hint in hints.items():
        if found := tried((key,)):
            yield (key,), found
        else:
            bound[hint] = (*bound.get(hint, ()), key)
    for group in bound.values():
        if len(group) > 1 and (found := tried(group)):
            yield group, found


def _fitting(seen: list[tuple[Lengths, int]], tensors: Sequence[Any], symbols: dict[str, Any]) -> Iterator[Any]:
    """The lengths, constant or symbolic, that have all the values which were `seen`."""
    formulas: list[Any] = [lambda _: seen[0][1]]
    for key in symbols:
        formulas += [
            lambda values, key=key: values[key] + (seen[0][1] - seen[0][0][key]),
            lambda values, key=key: values[key] // 2,
        ]
    formulas += [lambda values, x=x: math.prod(_value(length, values) for length in x.shape) for x in tensors]
    return (formula(symbols) for formula in formulas if all(formula(values) == length for values, length in seen))

"""A call as an operator takes it: a list of tensors, and the rest as text, such as `x=tensor, eps=1e-06`.

One schema then serves every op, and a traced graph shows its settings. `spell` is traced by `torch.compile`.
"""

import ast
import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from numbakern.autodiff.shaping import leaves, map_leaves
from numbakern.base.functions import UserFunction
from numbakern.quantization.array import QuantizedArray
from numbakern.torch.memory import TORCH_DTYPES
from numbakern.torch.quantized import QuantizedTensor

_NAMES = {"inf": math.inf, "nan": math.nan} | {dtype.name: dtype for dtype in TORCH_DTYPES}
_DTYPE_NAMES = {theirs: ours.name for ours, theirs in TORCH_DTYPES.items()}
_functions: dict[str, Any] = {}
"""The latest function of each digest, and each function that a traced graph names, by its digest and identity."""


def spell(name: str, value: Any, tensors: list[Any]) -> str:
    """The text of the argument `name`. Its tensors are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)):
        if torch.compiler.is_compiling():  # a setting is a constant of the graph
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return f"{value}"
    if isinstance(value, (tuple, list)):
        members = "".join([spell(name, member, tensors) + ", " for member in value])
        return f"quantized({members})" if isinstance(value, QuantizedTensor) else f"({members})"
    if isinstance(value, torch.dtype) and value in _DTYPE_NAMES:
        return _DTYPE_NAMES[value]
    if isinstance(value, complex):
        return f"complex({value.real}, {value.imag})"
    if isinstance(value, (np.number, np.bool_)):
        return spell(name, value.item(), tensors)
    if callable(value) and not isinstance(value, type):
        identity = id(value) if torch.compiler.is_compiling() else None
        return f"function({_register(name, value, identity)!r})"
    remedy = ". QuantizedTensor.from_array converts it" if isinstance(value, QuantizedArray) else ""
    raise TypeError(f"{name} is {type(value).__name__}; expected a tensor, a torch.dtype or a Python value{remedy}")


@torch.compiler.assume_constant_result
def _register(name: str, function: Any, identity: int | None) -> str:
    """Asking for the identity makes `torch.compile` trace again for another function.

    A graph keeps to that very function, since one that is equal today may capture another value tomorrow.
    """
    key = f"{UserFunction(name, function).digest} {identity}"
    _functions[key] = function
    return key


class _Later:
    """An argument that is made from each call's arrays."""

    def __init__(self, make: Callable[[Sequence[Any]], Any]) -> None:
        self.make = make


class Call(NamedTuple):
    constants: dict[str, Any]
    """Every argument, with the defaults. Those of `varying` are only placeholders."""
    varying: dict[str, Any]
    owners: tuple[str, ...]
    """The parameter that each tensor belongs to."""
    quantized: frozenset[str]

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return self.constants | {name: _filled(tree, arrays) for name, tree in self.varying.items()}

    def places(self, name: str) -> list[int]:
        return [index for index, owner in enumerate(self.owners) if owner == name]


def _filled(tree: Any, arrays: Sequence[Any]) -> Any:
    if type(tree) is _Later:
        return tree.make(arrays)
    return map_leaves(lambda leaf: leaf.make(arrays) if type(leaf) is _Later else leaf, tree)


@functools.lru_cache(maxsize=4096)
def parse(op: Callable[..., Any], text: str) -> Call:
    owners: list[str] = []
    quantized: set[str] = set()

    def read(name: str, node: ast.expr) -> Any:
        match node:
            case ast.Name(id="tensor"):
                owners.append(name)
                return _Later(operator.itemgetter(len(owners) - 1))
            case ast.Name(id=known):
                return _NAMES[known]
            case ast.Tuple(elts=members):
                return tuple(read(name, member) for member in members)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -read(name, operand)
            case ast.Call(func=ast.Name(id=kind), args=members):
                fields = tuple(read(name, member) for member in members)
                if kind == "quantized":
                    quantized.add(name)
                    return _Later(lambda arrays: QuantizedArray(*_filled(fields, arrays)))
                return complex(*fields) if kind == "complex" else _Later(lambda _: _functions[fields[0]])
        return ast.literal_eval(node)

    keywords = ast.parse(f"op({text})", mode="eval").body.keywords  # type: ignore[attr-defined]
    bound = inspect.signature(op).bind(**{keyword.arg: read(keyword.arg, keyword.value) for keyword in keywords})
    bound.apply_defaults()
    constants = {name: value for name, value in bound.arguments.items() if name not in ("out", "stream")}
    varying = {name: tree for name, tree in constants.items() if any(type(leaf) is _Later for leaf in leaves(tree))}
    return Call(constants, varying, tuple(owners), frozenset(quantized))

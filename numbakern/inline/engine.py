"""`Elementwise`: a broadcasting op from a function of scalars. Operators and users' functions use it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import references
from numbakern.call.host_tiles import write_by_tiles
from numbakern.call.op import Op, Operands
from numbakern.call.plan import Plan
from numbakern.call.program import Program
from numbakern.call.runtime_scalars import PYTHON_NUMBERS, pack_scalar, unpack_scalar
from numbakern.call.split import broadcasting
from numbakern.call.view import Spec, View
from numbakern.inline.plans import Constant, record_elementwise
from numbakern.inline.scalars import Kind, is_scalar, kind_of
from numbakern.runtime.array import Array, filling
from numbakern.runtime.device import recordings
from numbakern.runtime.importing import adopt


class Loop(NamedTuple):
    """The dtypes that the function takes and gives."""

    inputs: tuple[DType, ...]
    results: tuple[DType, ...]
    fault: tuple[type[Exception], str] | None = None
    """The error that the device function may report. It then takes the `program.fault` as one more argument."""
    operation: Hashable = None
    """In place of the op's own, where it depends on the dtypes. `reference` then gets it as its first argument,
    and the arrays to fill, if there are any yet, as `outs`."""


class Elementwise:
    """Call it with arrays and scalars by position, and with `out` and `stream`.

    - `resolve(*kinds)` returns the `Loop`, or raises. A kind is a dtype, or `int`, `float` or `complex` for a Python
      scalar, which is weak.
    - `reference(*arrays)` is the definition in NumPy. Like the device function it gets the loop's dtypes, with float32
      for the half types.
    - `builder` refers to a `build(config)` that returns `elementwise_kernel(config, function)`, and `operation`
      reaches it as `config.operation`.

    With `like_ufunc`, `reference` takes the operands in their own dtypes, and a ufunc's `signature`, `casting` and
    `out`. The `numpy` back end then needs no temporary arrays.

    Scalars are arguments of the launch, so a new value needs neither a new kernel nor a new plan.
    """

    def __init__(
        self,
        name: str,
        operands: tuple[str, ...],
        resolve: Callable[..., Loop],
        reference: Callable[..., Any],
        builder: KernelRef[Any],
        operation: Hashable,
        *,
        like_ufunc: bool = False,
    ) -> None:
        self.name, self.operands, self.like_ufunc = name, operands, like_ufunc
        self.resolve, self.reference = resolve, reference
        self.builder, self.operation = builder, operation
        self._variants: dict[tuple[Any, ...], _Variant] = {}

    def __call__(self, *given: Any, out: Any = None, stream: Any = None) -> Any:
        key: list[Any] = []
        arrays: list[Any] = []
        for value in given:
            if type(value) is not Array:
                if is_scalar(value):
                    key.append((type(value), getattr(value, "dtype", None)))
                    arrays.append(None)
                    continue
                value = adopt(self._name(len(key)), value)
            key.append(value.dtype)
            arrays.append(value)
        variant = self._variants.get(tuple(key))
        if variant is None:
            variant = self._variants[tuple(key)] = _Variant(self, given, arrays)
        packed: list[int] = []
        for index, dtype in variant.constants:
            packed += pack_scalar(self.operands[index], given[index], dtype)
        return variant.op.apply(arrays, (), out, stream, packed)

    def loop(self, kinds: Sequence[Kind], given: Sequence[Any]) -> Loop:
        """For a first call with such arguments. A subclass may look at their types."""
        return self.resolve(*kinds)

    def as_function(self) -> Callable[..., Any]:
        """An op of one or two operands as a plain function, which can be a method of `Array`.

        For `Array`s and Python numbers of kinds that it has met before, it goes straight to their variant.
        """
        variants, names = self._variants, self.operands

        def unary(x: Any, *, out: Any = None, stream: Any = None) -> Any:
            if type(x) is Array and (variant := variants.get((x.dtype,))):
                return variant.op.apply_to_one(x, (), out, stream)
            return self(x, out=out, stream=stream)

        def binary(x1: Any, x2: Any, *, out: Any = None, stream: Any = None) -> Any:
            first, second = type(x1), type(x2)
            if first is Array and second is Array and (variant := variants.get((x1.dtype, x2.dtype))):
                return variant.op.apply_to_two(x1, x2, out, stream)
            if first is Array and second in PYTHON_NUMBERS and (variant := variants.get((x1.dtype, (second, None)))):
                return variant.op.apply((x1, None), (), out, stream, pack_scalar(names[1], x2, variant.constants[0][1]))
            if second is Array and first in PYTHON_NUMBERS and (variant := variants.get(((first, None), x2.dtype))):
                return variant.op.apply((None, x2), (), out, stream, pack_scalar(names[0], x1, variant.constants[0][1]))
            return self(x1, x2, out=out, stream=stream)

        return unary if len(names) == 1 else binary

    def _name(self, index: int) -> str:
        return self.operands[index] if index < len(self.operands) else f"argument {index + 1}"


class _WritesInPlace(Op):
    """On the `numpy` back end, its reference writes straight into the results, or an `out` of their dtype."""

    def _on_host(
        self,
        plan: Plan,
        operands: Operands,
        targets: Operands,
        stream: int,
        resident: bool,
        settings: dict[str, Any],
        scalars: Sequence[int],
    ) -> list[Any]:
        arrays: list[Any] = []
        for target, (signature, nbytes) in zip(targets, plan.results, strict=True):
            if stream in recordings or (not resident if target is None else target.dtype != signature[2]):
                return super()._on_host(plan, operands, targets, stream, resident, settings, scalars)
            arrays.append(filling(plan.device.allocate(nbytes, 0), signature) if target is None else target)
        with np.errstate(all="ignore"):
            self.reference(*references.on_host(operands), scalars=scalars, outs=references.on_host(arrays))
        return arrays


class _Variant:
    """The op for one choice of dtypes, and of the operands that are scalars. Those are None among the arrays."""

    def __init__(self, parent: Elementwise, given: Sequence[Any], arrays: Sequence[Any]) -> None:
        if len(given) != len(parent.operands):
            raise TypeError(f"{parent.name} was given {len(given)} arguments; expected ({', '.join(parent.operands)})")
        kinds: list[Kind] = [
            kind_of(name, value) if array is None else dtypes.as_dtype(name, array.dtype, dtypes.NUMBERS)
            for name, value, array in zip(parent.operands, given, arrays, strict=True)
        ]
        self._parent, self._loop = parent, parent.loop(kinds, given)
        self.constants = [(index, self._loop.inputs[index]) for index, array in enumerate(arrays) if array is None]
        self._signature = tuple(map(dtypes.computed_as, self._loop.inputs + self._loop.results))
        names = tuple(f"{name}?" for name in parent.operands)
        # With several results, an `out` could also be the very same view as another `out`.
        alone = len(self._loop.results) == 1
        split = partial(broadcasting, results=len(self._loop.results))
        kind = _WritesInPlace if parent.like_ufunc or self._loop.operation is not None else Op
        self.op = kind(parent.name, names, self._check, self._reference, self._lower, elementwise=alone, split=split)

    def _check(self, *views: View | None) -> Any:
        shapes = {name: view.shape for name, view in zip(self._parent.operands, views, strict=True) if view}
        specs = tuple(Spec(broadcast_shape(shapes), dtype) for dtype in self._loop.results)
        return specs[0] if len(specs) == 1 else specs

    def _reference(self, *arrays: Any, scalars: Sequence[int] = (), outs: Sequence[Any] = ()) -> Any:
        values = list(arrays)
        for order, (index, dtype) in enumerate(self.constants):
            values[index] = unpack_scalar(scalars[2 * order : 2 * order + 2], dtype)
        if self._parent.like_ufunc:
            outs = outs or [np.empty(np.broadcast(*values).shape, dtype) for dtype in self._loop.results]
            ufunc = partial(self._parent.reference, signature=self._signature, casting="unsafe")
            if len(outs) > 1 or self._loop.fault:  # a fault is found before anything is written
                return ufunc(*values, out=tuple(outs))
            return write_by_tiles(lambda out, *inputs: ufunc(*inputs, out=(out,)), outs[0], values)
        inputs = [np.asarray(x, dtypes.computed_as(dtype)) for x, dtype in zip(values, self._loop.inputs, strict=True)]
        if self._loop.operation is None:
            return self._parent.reference(*inputs)
        return self._parent.reference(self._loop.operation, *inputs, outs=outs)

    def _lower(self, program: Program, result: Any, *views: Any) -> None:
        operands = list(views)
        for order, (index, dtype) in enumerate(self.constants):
            operands[index] = Constant(dtype, program.scalar(2 * order), program.scalar(2 * order + 1))
        results = result if isinstance(result, tuple) else (result,)
        given = self._loop.inputs
        if self._loop.fault:
            operands.append(Constant(dtypes.INT64, program.fault(*self._loop.fault)))
            given += (dtypes.INT64,)
        operation = self._parent.operation if self._loop.operation is None else self._loop.operation
        record_elementwise(program, self._parent.builder, operation, results, operands, given)


def broadcast_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that the named arguments broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"{listed}; expected shapes that broadcast together") from None

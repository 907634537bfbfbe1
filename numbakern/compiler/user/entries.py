"""The two shapes of a user's function, on any target: a function of scalars, and a body that takes arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature, UserFunction, input_dtype
from numbakern.compiler.kinds import ArrayKind, Returned, TupleKind, parameter_codes
from numbakern.compiler.user import arrays, matrices
from numbakern.compiler.user.conversions import assigned, from_register, register_type
from numbakern.compiler.user.targets import Cpu, Target
from numbakern.compiler.user.translator import translate
from numbakern.compiler.user.values import (
    BIT,
    BYTE,
    INT64,
    Array,
    Number,
    Opaque,
    Refusal,
    describe,
    here,
    integer,
    is_constant,
    number,
)

_DETAILS = INT64.as_pointer()
_WIDTHS = {"b": 8, "h": 16, "i": 32, "q": 64}


def flat_dtypes(inputs: tuple[Any, ...]) -> list[DType]:
    """Of a `Signature`'s inputs, in the order of the parameters."""
    names = [name for each in inputs for name in (each if isinstance(each, tuple) else (each,))]
    return list(map(input_dtype, names))


def _call(signature: Signature, values: Iterator[Any]) -> tuple[Any, ...]:
    """Call a function of scalars. Returns its results, each a number."""
    function, tupled = signature.function, isinstance(signature.inputs[0], tuple)

    def argument(name: Any) -> Any:
        if isinstance(name, tuple):
            return tuple(map(argument, name))
        if name == "int":
            return integer(next(values))
        x = from_register(next(values), input_dtype(name))
        strict = name.startswith("np.") or (isinstance(function.function, np.ufunc) and x.kind in "bi")
        return replace(x, strict=strict)

    arguments = tuple(map(argument, signature.inputs))
    if signature.shapes:
        arguments = tuple(matrices.unflattened(iter(each), signature.shapes) for each in arguments)
    returned = arguments[0] if signature.narrows else here.call(function.function, *arguments)
    if signature.shapes:
        returned = matrices.flattened(function.name, returned, signature.shapes)
    items = returned if isinstance(returned, tuple) else (returned,)
    count = len(signature.inputs[0]) if tupled else len(signature.results) or len(items)
    valid = len(items) == count > 0 and isinstance(returned, tuple) == (tupled or count > 1)
    valid &= not isinstance(returned, arrays.Matrix)
    if not valid or not all(isinstance(item, Number) or is_constant(item) for item in items):
        free = "a number, or a tuple of two or more," if not signature.results else "a number"
        wanted = f"a tuple of {count} numbers" if tupled else free
        raise Refusal(f"{function.name} returns {describe(returned)}; expected {wanted} on every path")
    return items


def returned(signature: Signature) -> tuple[list[Returned], bool]:
    """What a function of scalars returns, and whether it can fault. The signature's results are not read."""

    def body(*values: Any) -> list[Returned]:
        items = map(number, _call(signature, iter(values)))
        return [Returned(x.kind, x.dtype and x.dtype.name, x.strict, x.low, x.high, bool(x.flaws)) for x in items]

    target, parameters = Cpu(), [*map(register_type, flat_dtypes(signature.inputs)), _DETAILS]
    found = translate(signature.function, target, parameters, body)[1]
    return found or [Returned("b", None, False, 0, 1, False)], bool(target.faults)


class ScalarFunction:
    def __init__(self, signature: Signature, target: Target) -> None:
        inputs, self._results = flat_dtypes(signature.inputs), list(map(np.dtype, signature.results))

        def body(*values: Any) -> None:
            items = _call(signature, iter(values))
            for item, dtype, address in zip(items, self._results, values[len(inputs) :], strict=False):
                here.builder.store(assigned(item, dtype, signature.casts), address)

        addresses = [register_type(dtype).as_pointer() for dtype in self._results]
        parameters = [*map(register_type, inputs), *addresses, _DETAILS]
        self._function = translate(signature.function, target, parameters, body)[0]

    def call(self, builder: Any, values: Sequence[Any], details: Any = None) -> tuple[Any, list[Any]]:
        """Emit a call. Returns the code of its fault or 0, and its results, which are zero after a fault."""
        own = self._function
        function = builder.module.globals.get(own.name) or ir.Function(builder.module, own.ftype, own.name)
        block = builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        results = [builder.alloca(register_type(dtype)) for dtype in self._results]
        builder.position_at_end(block)
        for dtype, result in zip(self._results, results, strict=True):
            builder.store(register_type(dtype)(None), result)
        code = builder.call(function, [*values, *results, details or _DETAILS(None)])
        return code, [builder.load(result) for result in results]


def parameter_types(kinds: Sequence[Any]) -> list[Any]:
    return [ir.IntType(_WIDTHS[code]) for kind in kinds for code in parameter_codes(kind)]


def body_function(function: UserFunction, kinds: Sequence[Any], target: Target, loop: bool) -> Any:
    """`code = body(*parameters, trusted, details)`. In a `loop` the first parameter is the index.

    With `trusted`, the caller has checked that index against the lengths that the target names.
    """

    def body(*values: Any) -> None:
        parameters, bits = iter(values), (2 << i for i in itertools.count())
        first = [integer(next(parameters), 0, arrays.LONGEST)] if loop else []
        result = here.call(
            function.function, *first, *(_argument(kind, parameters, bits) for kind in kinds[len(first) :])
        )
        if not loop and result is not None:
            raise Refusal(f"{function.name} returns {describe(result)}; expected nothing, as from any kernel")

    return translate(function, target, [*parameter_types(kinds), BIT, _DETAILS], body)[0]


def _argument(kind: Any, parameters: Iterator[Any], bits: Iterator[int]) -> Any:
    builder = here.builder
    if isinstance(kind, TupleKind):
        return tuple.__new__(kind.kind, [_argument(item, parameters, bits) for item in kind.items])
    if isinstance(kind, ArrayKind):
        data, writable = here.target.pointer(next(parameters)), next(bits) * kind.writable
        shape = tuple(integer(next(parameters), 0, arrays.LONGEST) for _ in range(kind.ndim))
        strides = tuple(integer(next(parameters), -arrays.LONGEST, arrays.LONGEST) for _ in range(kind.ndim))
        if kind.contiguous:
            return arrays.dense(data, shape, kind.dtype, writable)
        return Array(Opaque(data), shape, strides, kind.dtype, writable, False)
    if kind is None:
        return None
    dtype, wanted = kind.dtype, register_type(kind.dtype)
    if dtype.kind == "c":
        value = wanted(None)
        for i, part in enumerate(wanted.elements):
            value = builder.insert_value(value, builder.bitcast(next(parameters), part), i)
    elif dtype == dtypes.BOOL:
        value = builder.icmp_unsigned("!=", next(parameters), BYTE(0))
    else:
        value = builder.bitcast(next(parameters), wanted)
    x = replace(from_register(value, dtype), strict=kind.numpy)
    return replace(x, dtype=None) if x.kind == "i" and not kind.numpy else x

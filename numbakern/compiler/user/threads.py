"""`numba.cuda` in a user's function. Atomics and local arrays work everywhere, and the rest only in a whole kernel."""

import functools
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.np import numpy_support

from numbakern.base import dtypes
from numbakern.base.functions import from_library
from numbakern.compiler.user import arrays, library, prelude
from numbakern.compiler.user.conversions import (
    assigned,
    cast,
    fits,
    from_register,
    in_register,
    load,
    settled,
    store,
)
from numbakern.compiler.user.values import (
    INT32,
    INT64,
    LARGEST,
    UINT64,
    Array,
    Number,
    Opaque,
    Refusal,
    describe,
    here,
    integer,
    is_constant,
    number,
    present,
)

_REGISTERS = {
    cuda.threadIdx: ("tid", 0, 1023),
    cuda.blockDim: ("ntid", 1, 1024),
    cuda.blockIdx: ("ctaid", 0, 2**31 - 2),
    cuda.gridDim: ("nctaid", 1, 2**31 - 1),
}
_WORDS = (dtypes.INT32, dtypes.UINT32, dtypes.INT64, UINT64)
_ATOMIC_DTYPES = dict.fromkeys(("and_", "or_", "xor", "exch", "cas"), _WORDS) | dict.fromkeys(
    ("inc", "dec"), _WORDS[1::2]
)


def _require_kernel(what: str) -> None:
    if not here.target.whole_kernel:
        raise Refusal(f"{what} is not available here, where the function must also run on a CPU; only in an @nk.kernel")


def special_register(name: str, low: int, high: int) -> Number:
    return integer(here.builder.zext(here.external(f"llvm.nvvm.read.ptx.sreg.{name}", INT32), INT64), low, high)


def register(value: Any) -> Any:
    """The number that `cuda.laneid` or `cuda.warpsize` stands for, or else the value itself."""
    if value is cuda.laneid or value is cuda.warpsize:
        _require_kernel(f"cuda.{value.__name__}")
        return special_register("laneid", 0, 31) if value is cuda.laneid else 32
    return value


def attribute(owner: Any, name: str) -> Any:
    """Of a library's object, or None."""
    if isinstance(owner, Opaque):
        context = here.target.context
        kind = context.typing_context.resolve_getattr(owner.numba_type, name)
        emit = kind and context.get_getattr(owner.numba_type, name)
        return kind and _from_numba(emit(context, here.builder, owner.numba_type, owner.value, name), kind)
    if isinstance(owner, type) and owner in _REGISTERS and name in ("x", "y", "z"):
        _require_kernel(f"cuda.{owner.__name__}")
        register_name, low, high = _REGISTERS[owner]
        return special_register(f"{register_name}.{name}", low, high)
    return getattr(owner, name, None)


def _grid(size: bool, ndim: int) -> Any:
    def along(axis: str) -> Any:
        threads, thread, block, blocks = (
            attribute(each, axis) for each in (cuda.blockDim, cuda.threadIdx, cuda.blockIdx, cuda.gridDim)
        )
        return here.call(lambda a, b, c: a * b + c, threads, *((blocks, 0) if size else (block, thread)))

    return along("x") if ndim == 1 else tuple(map(along, {2: "xy", 3: "xyz"}[ndim]))


def _atomic(name: str, array: Any, key: Any, *operands: Any) -> Number:
    arrays.require_writable(array := present(array))
    dtype, element = array.dtype, arrays.view(array, key)
    allowed = _ATOMIC_DTYPES.get(name, (*_WORDS, dtypes.FLOAT32, dtypes.FLOAT64))
    if dtype not in allowed or element.shape:
        raise Refusal(f"cuda.atomic.{name} takes one element of an array of {', '.join(map(str, allowed))}")
    # Adding -1 to an unsigned counter is as in CUDA.
    values = [from_register(assigned(x, dtype, wraps=name in ("add", "sub", "and_")), dtype) for x in operands]
    here.target.atomics = True
    if here.target.context is not None:
        one = arrays.dense(element.data.value, (1,), dtype)
        function = here.target.context.typing_context.resolve_getattr(types.Module(cuda.atomic), name)
        return _call_numba(function, name, (one, 0, *values))
    old = from_register(load(element.data.value, dtype), dtype)
    new = here.call(prelude.ATOMICS[name], *(cast(x, dtype) for x in (old, *values)))
    store(assigned(new, dtype), element.data.value, dtype)
    return old


def _shared_array(shape: Any, dtype: Any, alignment: Any = None) -> Array:
    _require_kernel("cuda.shared")
    return arrays.allocate("shared", shape, dtype, alignment)


_FUNCTIONS: dict[Any, Any] = {
    cuda.local.array: functools.partial(arrays.allocate, "local"),
    cuda.shared.array: _shared_array,
    cuda.const.array_like: lambda array: array,
    cuda.grid: functools.partial(_grid, False),
    cuda.gridsize: functools.partial(_grid, True),
    cuda.fma: functools.partial(library.function_of_floats, "fma", np),
    cuda.atomic.compare_and_swap: lambda array, old, new: _atomic("cas", array, 0, old, new),
} | {getattr(cuda.atomic, name): functools.partial(_atomic, name) for name in prelude.ATOMICS}


def call(callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A call of a library's function that is not in `library.FUNCTIONS`."""
    if callee in _FUNCTIONS:
        return _FUNCTIONS[callee](*arguments, **keywords)
    if isinstance(callee, types.Number | types.Boolean) or type(callee).__name__ in ("Integer", "Float", "Complex"):
        return here.call(arrays.as_dtype(callee).type, *arguments)
    module = getattr(callee, "__module__", None) or type(callee).__module__
    if not (from_library(callee) and module.partition(".")[0] == "numba") or keywords:
        raise Refusal(f"{getattr(callee, '__name__', callee)} is not available in a compiled function")
    _require_kernel(f"cuda.{describe(callee)}")
    typing, name = here.target.context.typing_context, describe(callee)
    stub = isinstance(callee, type) and getattr(cuda, name, None) is callee  # Numba knows these only as attributes
    function = typing.resolve_getattr(types.Module(cuda), name) if stub else None
    return _call_numba(function or typing.resolve_value_type(callee), name, arguments)


def _call_numba(function: Any, name: str, arguments: tuple[Any, ...]) -> Any:
    context = here.target.context
    kinds, values = zip(*map(_to_numba, arguments), strict=True) if arguments else ((), ())
    signature = context.typing_context.resolve_function_type(function, kinds, {})
    if signature is None:
        raise Refusal(f"{name} does not take {describe(arguments)}")
    given = [context.cast(here.builder, *each) for each in zip(values, kinds, signature.args, strict=False)]
    return _from_numba(context.get_function(function, signature)(here.builder, given), signature.return_type)


def _to_numba(value: Any) -> tuple[Any, Any]:
    context, builder, value = here.target.context, here.builder, present(value)
    if isinstance(value, Opaque):
        return value.numba_type, value.value
    if isinstance(value, str) or (type(value) is int and abs(value) <= LARGEST):
        kind = types.literal(value)
        return kind, context.get_constant(types.int64, value) if is_constant(value) else context.get_dummy_value()
    if isinstance(value, Array):
        here.target.written |= value.writable >> 1
        kind = types.Array(numpy_support.from_dtype(value.dtype), len(value.shape), "A", not value.writable)
        array = context.make_array(kind)(context, builder)
        shape, strides = ([arrays.index(n).value for n in each] for each in (value.shape, value.strides))
        data = builder.bitcast(value.data.value, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=value.dtype.itemsize, meminfo=None
        )
        return kind, array._getvalue()
    x = number(value)
    if x.kind == "i":
        x = settled(x)
        dtype = x.dtype if x.dtype and fits(x, x.dtype) else UINT64 if x.high > LARGEST else dtypes.INT64
    else:
        dtype = dtypes.computed_as(x.dtype or np.dtype({"b": "?", "f": "f8", "c": "c16"}[x.kind]))
    return numpy_support.from_dtype(dtype), in_register(x, dtype)


def _from_numba(value: Any, kind: Any) -> Any:
    kind = types.unliteral(kind)
    if isinstance(kind, types.BaseTuple):
        return tuple(_from_numba(here.builder.extract_value(value, i), item) for i, item in enumerate(kind))
    if isinstance(kind, types.Number | types.Boolean):
        return from_register(value, np.dtype(str(kind)))
    return None if kind == types.none else Opaque(value, value.type, kind)

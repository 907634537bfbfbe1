"""Users' functions on the CPU, from the disk cache or from the compiler. Only the latter imports Numba."""

import ctypes
import functools
import importlib
import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import INT64
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.functions import FAULTS, Signature, UserFunction, input_dtype
from numbakern.base.launch import Binary, Resources
from numbakern.compiler import cache, guard, sources
from numbakern.compiler.kinds import ArrayKind, Returned, ScalarKind

_LOOPS = "numbakern.compiler.user.cpu"
WORTH_COMPILING = 1 << 17
"""A reference that could do without a compiled loop uses one from so many elements on."""
_VECTOR_BYTES = 16
_STRIP = 32
"""A transposed array is read this many columns at a time, so that its lines stay in the cache."""
_VECTORIZED = re.compile(
    r'^declare (float|double) @"((?:exp|expm1|log|log1p|a?(?:sin|cos|tan)h?|erfc?)f|exp|tanh)"\(.*', re.MULTILINE
)
"""NumPy has SIMD code for these, and glibc's libmvec keeps up with it."""


class Loop(NamedTuple):
    run: Callable[[Sequence[int]], None]
    """It takes int64 words, and raises its fault."""
    written: int
    """As `Binary.written`."""


_loaded: FifoCache[Hashable, Loop] = FifoCache(256)


def _stored(identity: str, make: Callable[[], tuple[str, bytes]]) -> tuple[str, bytes]:
    """Text and code, kept as a kernel's are."""

    def as_binary() -> Binary:
        return Binary("", "", (), *make(), Resources(0, 0, 0, 0, ()))

    identity = f"{identity} {sources.digest(_LOOPS)} {sources.digest(__name__)}"
    entry = cache.stored(identity, as_binary, lambda: sources.unchanged(_LOOPS))
    return entry.ptx, entry.cubin


@functools.lru_cache(maxsize=256)
def returned(signature: Signature) -> tuple[tuple[Returned, ...], bool]:
    """What a function of scalars returns, on every back end, and whether it can fault."""

    def infer() -> tuple[str, bytes]:
        return json.dumps(importlib.import_module("numbakern.compiler.user.entries").returned(signature)), b""

    items, faults = json.loads(_stored(f"results of {signature}", infer)[0])
    return tuple(Returned(*item) for item in items), faults


def load(loop: str, *arguments: Hashable) -> Loop:
    """The loop that a function of `user.cpu` builds from `arguments`."""
    key = loop, *arguments
    if (found := _loaded.get(key)) is not None:
        return found

    def compile_afresh() -> tuple[str, bytes]:
        text, *traits = getattr(importlib.import_module(_LOOPS), loop)(*arguments)
        return json.dumps(traits), _optimise(text)

    with guard.compiling():  # a forked child would find llvmlite's lock held
        traits, code = _stored(f"{key} {_processor()}", compile_afresh)
        llvm = _llvm()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    atomics, written = json.loads(traits)
    # Atomics are plain reads and writes here, so such a loop keeps Python's lock.
    prototype = (ctypes.PYFUNCTYPE if atomics else ctypes.CFUNCTYPE)(ctypes.c_int32, ctypes.c_void_p)
    entry = prototype(engine.get_function_address("run"))

    def run(words: Sequence[int], alive: Any = engine) -> None:
        packed = (ctypes.c_int64 * (2 + len(words)))(0, 0, *words)
        if code := entry(packed):
            line, kind = divmod(code - 1, len(FAULTS))
            name, fault = list(FAULTS.items())[kind]
            raise fault.error(fault.message.format(value=packed[0] if name == "index" else line, limit=packed[1]))

    return _loaded.remember(key, Loop(run, written))


def apply(signature: Signature, arrays: Sequence[Any], outs: Sequence[Any] = ()) -> list[NDArray[Any]]:
    """The function's results for each element of the arrays, which broadcast. They also fill any `outs`."""
    arrays = [_aligned(x, input_dtype(name)) for x, name in zip(arrays, signature.inputs, strict=True)]
    shape = np.broadcast(*arrays).shape
    direct = len(outs) == 1 and outs[0].flags.aligned and not any(_clobbers(outs[0], x) for x in arrays)
    results = list(outs) if direct else [np.empty(shape, name) for name in signature.results]
    if not results[0].size:
        return results
    # NumPy broadcasts the arrays, and merges the axes that it can.
    views = [x.reshape(1) if not x.ndim else x for x in np.nditer([*arrays, *results], order="C").itviews]
    steps = tuple(x.strides[-1] // x.itemsize if x.strides[-1] in (0, x.itemsize) else None for x in views)
    run, width = load("elementwise", signature, views[0].ndim, steps).run, views[0].shape[-1]
    transposed = views[0].ndim > 1 and any(abs(x.strides[-1]) > abs(x.strides[-2]) > 0 for x in views)
    for start in range(0, width, _STRIP if transposed else width):
        parts = [x[..., start : start + _STRIP] for x in views] if transposed else views
        run([*parts[0].shape, *(word for x in parts for word in (x.ctypes.data, *x.strides))])
    for out, result in () if direct else zip(outs, results, strict=False):
        out[...] = result
    return results


def for_each(body: Callable[..., None], count: int, result: NDArray[Any], *arrays: NDArray[Any]) -> None:
    """Run `body(i, result, *arrays)` for i below `count`, for a reference of ours. Its sums have no fixed order.

    It may write to those of the arrays that are contiguous and aligned, as `result` must be. The others are copied.
    """
    given = [result, *(_aligned(x, None, "C") for x in arrays)]
    words = (word for x in given for word in (x.ctypes.data, *x.shape, *x.strides))
    _own_loop(body, *((x.dtype, x.ndim) for x in given)).run([count, *words])


@functools.cache
def _own_loop(body: Callable[..., None], *arrays: tuple[Any, int]) -> Loop:
    kinds = (ScalarKind(INT64, False), *(ArrayKind(dtype, ndim, True, True) for dtype, ndim in arrays))
    return load("reassociated", UserFunction("body", body), kinds)


def copy_transposed(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source.T`, for matrices of one dtype whose rows are contiguous and which do not overlap."""
    side = _VECTOR_BYTES // source.itemsize
    rows, columns = (extent // side * side for extent in source.shape)
    matrices = (word for x in (source, target) for word in (x.ctypes.data, x.strides[0]))
    load("transpose", source.itemsize, side).run([rows // side, columns // side, *matrices])
    target[:, rows:], target[columns:, :rows] = source[rows:].T, source[:rows, columns:].T


def _clobbers(out: NDArray[Any], x: NDArray[Any]) -> bool:
    """Whether writing an element of `out` may change another element of `x`."""
    return np.may_share_memory(out, x) and out.__array_interface__ != x.__array_interface__


def _aligned(value: Any, dtype: Any, order: Any = None) -> NDArray[Any]:
    array = np.asarray(value, dtype, order)
    return array if array.flags.aligned else array.copy()


def scan(signature: Signature, arrays: Sequence[NDArray[Any]], axis: int) -> list[NDArray[Any]]:
    """The running results of a function of two items. An item has an element of each array."""
    arrays = [_aligned(x, name, "C") for x, name in zip(arrays, signature.results, strict=True)]
    shape, results = arrays[0].shape, [np.empty_like(x) for x in arrays]
    if not arrays[0].size:
        return results
    sets, lines = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    room = [np.empty(lines, x.dtype) for x in arrays]
    load("scan", signature, lines == 1).run(
        [sets, shape[axis], lines, *(x.ctypes.data for x in (*arrays, *results, *room))]
    )
    return results


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _processor() -> tuple[str, str, tuple[str, ...]]:
    """The CPU's name, its features, and the AVX2 functions of libmvec that it can call."""
    llvm = _llvm()
    features, names = llvm.get_host_cpu_features().flatten(), []
    if "+avx2" in features:
        try:
            llvm.load_library_permanently("libmvec.so.1")
            names = [name for name in ("expf", "tanhf") if llvm.address_of_symbol(f"_ZGVdN8v_{name}")]
        except RuntimeError:  # another C library
            pass
    return llvm.get_host_cpu_name(), features, tuple(names)


def _machine() -> Any:
    name, features, _ = _processor()
    return _llvm().Target.from_default_triple().create_target_machine(name, features, opt=3, jit=True)


def _with_vector_variant(declaration: re.Match[str]) -> str:
    """One element goes through the vector function too, so that its result does not depend on its place."""
    kind, name = declaration.groups()
    lanes = 8 if kind == "float" else 4
    vector, wide = f"<{lanes} x {kind}>", f"_ZGVdN{lanes}v_{name}"
    if not _processor()[2] or not _llvm().address_of_symbol(wide):
        return declaration[0]
    pure = "readnone nounwind willreturn speculatable"
    return f"""declare {vector} @{wide}({vector}) {pure}
@keep_{name} = constant ptr @{wide}
define weak {kind} @"one_{name}"({kind} %x) {pure} noinline
    "vector-function-abi-variant"="_ZGV_LLVM_N{lanes}v_one_{name}({wide})" {{
  %first = insertelement {vector} poison, {kind} %x, i32 0
  %all = shufflevector {vector} %first, {vector} poison, <{lanes} x i32> zeroinitializer
  %results = call {vector} @{wide}({vector} %all)
  %result = extractelement {vector} %results, i32 0
  ret {kind} %result
}}"""


def _optimise(text: str) -> bytes:
    llvm, machine = _llvm(), _machine()
    text = _VECTORIZED.sub(_with_vector_variant, text)
    for name in re.findall(r'define weak \w+ @"one_(\w+)"', text):
        text = text.replace(f'@"{name}"', f'@"one_{name}"')
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = True
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))

"""Users' functions on the GPU: as device functions inside our kernels, or as kernels of their own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.cudadrv import nvvm
from numba.cuda.np import numpy_support

from numbakern.base import dtypes
from numbakern.base.functions import Signature, UserFunction, input_dtype
from numbakern.base.launch import Binary
from numbakern.compiler import frontend
from numbakern.compiler.contexts import configured
from numbakern.compiler.kinds import parameter_codes
from numbakern.compiler.primitive import Primitive, Site
from numbakern.compiler.startup import compiling_for
from numbakern.compiler.user import entries
from numbakern.compiler.user.targets import Gpu
from numbakern.compiler.user.values import BIT, INT32, INT64


def _numba_type(name: Any) -> Any:
    if isinstance(name, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, name)))
    return numpy_support.from_dtype(dtypes.computed_as(input_dtype(name)))


def _emit(signature: Signature, site: Site) -> Any:
    target, builder, values = Gpu(), site.builder, []
    function = entries.ScalarFunction(signature, target)
    target.library.add_ir_module(target.module)
    target.library.finalize()
    site.context.add_linking_libs([target.library])
    for place, name in enumerate(signature.inputs):
        value = site.cast(place, _numba_type(name))
        values += [builder.extract_value(value, i) for i in range(len(name))] if isinstance(name, tuple) else [value]
    results = function.call(builder, values)[1]
    kind = _result_type(signature)
    return site.context.make_tuple(builder, kind, results) if isinstance(kind, types.BaseTuple) else results[0]


def _result_type(signature: Signature) -> Any:
    several = len(signature.results) > 1 or isinstance(signature.inputs[0], tuple)
    return _numba_type(signature.results if several else signature.results[0])


def device_function(signature: Signature) -> Any:
    """A user's function of scalars, for our kernels to call."""
    return Primitive(signature.function.name, lambda *_: _result_type(signature), functools.partial(_emit, signature))


def on_device(function: UserFunction) -> Any:
    """The same for any arguments. The result has the first one's type, as with `UserFunction.on_host`."""

    def emit(site: Site) -> Any:
        inputs = tuple(str(types.unliteral(kind)) for kind in site.types)
        return _emit(Signature(function, inputs, inputs[:1]), site)

    return Primitive(function.name, lambda first, *_: first, emit)


def compile_body(function: UserFunction, kinds: Sequence[Any], architecture: str, threads: int | None) -> Binary:
    """A whole kernel. With `threads`, the most in a block, it is a loop: the first argument is the count."""
    capability, loop = frontend.capability_of(architecture), threads is not None
    with compiling_for(capability), configured(capability):
        target = Gpu(whole_kernel=not loop)
        with target.context.push_code_library(target.library):
            body = entries.body_function(function, kinds, target, loop)
        body.linkage = "internal"
        entry = ir.Function(
            target.module, ir.FunctionType(ir.VoidType(), entries.parameter_types(kinds)), "entry_point"
        )
        builder, arguments, runs = ir.IRBuilder(entry.append_basic_block()), list(entry.args), BIT(1)
        if loop:
            block, size, thread = (_register(builder, name) for name in ("ctaid", "ntid", "tid"))
            index = builder.add(builder.mul(block, size), thread)
            arguments[0], runs = index, builder.icmp_signed("<", index, arguments[0])
        with builder.if_then(runs):
            builder.call(body, [*arguments, BIT(0), body.args[-1].type(None)])
        builder.ret_void()
        nvvm.set_cuda_kernel(entry)
        nvvm.set_launch_bounds(entry, threads)
        target.library.add_ir_module(target.module)
        target.library.finalize()
        modules = frontend.modules_of(target.library)
    codes = tuple(code for kind in kinds for code in parameter_codes(kind))
    binary = frontend.to_binary(modules, "parallel_for" if loop else function.function.__name__, codes, architecture)
    return dataclasses.replace(binary, written=target.written)


def _register(builder: Any, name: str) -> Any:
    read = builder.module.declare_intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}.x", fnty=ir.FunctionType(INT32, []))
    return builder.zext(builder.call(read, []), INT64)

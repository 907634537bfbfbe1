"""A `@cuda.jit` function to a `Binary`, for a named architecture and with no GPU."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba.cuda import compiler, types
from numba.cuda.cudadrv import nvvm
from numba.cuda.cudadrv.error import NvvmError
from numba.cuda.np import numpy_support

from numbakern.base.errors import DeviceError
from numbakern.base.functions import FAULT_PARAMETER
from numbakern.base.launch import Binary
from numbakern.compiler import intrinsics, toolchain
from numbakern.compiler.assembler import assemble
from numbakern.compiler.contexts import configured
from numbakern.compiler.diagnostics import short_errors
from numbakern.compiler.inference import infer
from numbakern.compiler.lowering import lower
from numbakern.compiler.parameters import TENSOR_MAP, Tensor, parameter_names
from numbakern.compiler.startup import compiling_for

# On Hopper and later a kernel starts with this, or places it itself, so that its launch may overlap the one before.
_GRIDDEPCONTROL_WAIT = "\tgriddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;\n"


def compile_kernel(kernel: Any, architecture: str) -> Binary:
    """Compile a `@cuda.jit` function of ours, whose parameters are annotated as in `parameters`."""
    described = [_describe(parameter.annotation) for parameter in inspect.signature(kernel.py_func).parameters.values()]
    codes = tuple(code for _, codes in described for code in codes)
    capability = capability_of(architecture)
    with compiling_for(capability), configured(capability), short_errors():
        typed = infer(kernel.py_func, tuple(kind for kind, _ in described))
        if typed.result != types.none:
            raise TypeError(f"The kernel {kernel.py_func.__name__} returns {typed.result}; expected nothing")
        library, descriptor = lower(typed, inline=False)
        entry = library.get_function(descriptor.mangled_name)
        compiler.kernel_fixup(entry, debug=False)
        nvvm.set_launch_bounds(entry, kernel.targetoptions.get("launch_bounds"))
        modules = modules_of(library)
    binary = to_binary(modules, kernel.py_func.__name__, codes, architecture)
    return dataclasses.replace(binary, names=parameter_names(kernel.py_func))


def capability_of(architecture: str) -> tuple[int, int]:
    return divmod(int(re.sub(r"\D", "", architecture)), 10)


def modules_of(library: Any) -> list[str]:
    """The text of each LLVM module. Numba lists one again for every chain of calls that reaches it."""
    return [str(module) for module in dict.fromkeys(library.modules)]


def to_binary(modules: Sequence[str], name: str, codes: tuple[str, ...], architecture: str) -> Binary:
    major, minor = capability = capability_of(architecture)
    modules = [intrinsics.finish_module(text, 10 * major + minor) for text in modules]
    # From Blackwell on, NVVM runs a newer LLVM that leaves marked loops rolled. ptxas takes older targets' PTX.
    virtual = architecture.replace("sm", "compute") if capability < (10, 0) else "compute_90"
    try:
        ptx = _optimise(modules, virtual)
    except NvvmError as error:
        raise DeviceError(f"NVVM could not compile for {architecture}: {error}\n{toolchain.REMEDY}") from None
    name = "nk_" + re.sub(r"\W", "", name, flags=re.ASCII)
    ptx = ptx.rstrip("\0").replace(re.findall(r"\.entry (\S+?)\(", ptx)[0], name)
    ptx = re.sub(r"^\.common \.global .*NumbaEnv.*\n", "", ptx, flags=re.MULTILINE)  # one for each function, never read
    ptx = re.sub(r"\t// begin inline asm\n\s*// end inline asm\n", "", ptx)
    for index in _tensor_maps(codes):
        ptx = _pass_by_value(ptx, f"{name}_param_{index}")
    if capability >= (9, 0) and "griddepcontrol.wait" not in ptx:
        ptx = _griddepcontrol_wait(ptx)
    # A user's function names the parameters through which it reports faults. Its caller knows nothing of them.
    faults = [f"\t.param .u64 {fault}" for fault in sorted(set(re.findall(rf"{FAULT_PARAMETER}\w+", ptx)))]
    if faults:
        own = re.findall(rf"\.entry {name}\(([^)]*)\)", ptx)[0]
        ptx = ptx.replace(f"{name}({own})", f"{name}(" + ",\n".join(filter(None, [own.rstrip(), *faults])) + "\n)")
    return assemble(ptx, name, architecture, codes + ("q",) * len(faults))


def _optimise(modules: Sequence[str], virtual_architecture: str) -> str:
    """LLVM text to PTX. Reading libdevice takes as long as a small kernel, so it is linked only where it is called."""
    unit = nvvm.CompilationUnit({"arch": virtual_architecture, "opt": 3})
    for text in modules:
        unit.add_module(nvvm.llvm_replace(text).encode())
    unit.verify()
    if any("__nv_" in text for text in modules):
        unit.lazy_add_module(nvvm.LibDevice().get())
    return bytes(unit.compile()).decode()


def _describe(annotation: Any) -> tuple[Any, tuple[str, ...]]:
    """The Numba type of an annotation, or of its metadata, and the codes of the scalars that it flattens into."""
    if isinstance(annotation, str):
        return numpy_support.from_dtype(np.dtype("q" if annotation == TENSOR_MAP else annotation)), (annotation,)
    if typing.get_origin(annotation) is typing.Annotated:
        if annotation.__origin__ is Tensor:
            rank = annotation.__metadata__[0]
            return types.NamedTuple([types.int64, types.UniTuple(types.int64, rank)], Tensor), ("q",) * (1 + rank)
        return _describe(annotation.__metadata__[0])
    named = hasattr(annotation, "_fields")
    if not named and not isinstance(annotation, tuple):
        raise TypeError(f"A kernel's parameter is annotated as {annotation!r}; see numbakern.compiler.parameters")
    fields = [_describe(field) for field in (annotation.__annotations__.values() if named else annotation)]
    kind = types.BaseTuple.from_types([kind for kind, _ in fields], annotation if named else None)
    return kind, tuple(code for _, codes in fields for code in codes)


def _tensor_maps(codes: tuple[str, ...]) -> Iterator[int]:
    return (index for index, code in enumerate(codes) if code == TENSOR_MAP)


def _pass_by_value(ptx: str, parameter: str) -> str:
    """Widen a 64-bit parameter to a tensor map, and make each read of it take its address instead."""
    ptx = re.sub(rf"\.param \.[ub]64 {parameter}\b", f".param .align 64 .b8 {parameter}[128]", ptx)
    address = rf"mov.u64 \1, {parameter};\n\tcvta.param.u64 \1, \1;"
    return re.sub(rf"ld\.param\.[ub]64\s+(%\w+), \[{parameter}\];", address, ptx)


def _griddepcontrol_wait(ptx: str) -> str:
    """Insert `_GRIDDEPCONTROL_WAIT` after the entry's declarations."""
    start = re.search(r"\.entry [^{]*\{(?:\s*(?:\.[^;]*;|//.*))*\n", ptx)
    assert start is not None
    return ptx[: start.end()] + _GRIDDEPCONTROL_WAIT + ptx[start.end() :]

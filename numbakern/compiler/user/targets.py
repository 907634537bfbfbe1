"""The little that differs between the GPU and the CPU: the C library, memory spaces, half types and faults."""

import itertools
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any

from llvmlite import binding, ir
from numba.cuda.core import callconv
from numba.cuda.descriptor import cuda_target

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import FAULT_PARAMETER, FAULTS
from numbakern.base.launch import STATUS_BYTES
from numbakern.compiler.user.conversions import as_real, memory_type, settled
from numbakern.compiler.user.values import (
    BIT,
    BYTE,
    DOUBLE,
    FLOAT,
    INT16,
    INT32,
    INT64,
    POINTER,
    Number,
    here,
    integer,
    number,
)

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_names = itertools.count()


def _assembly(text: str, constraints: str, result: Any, *values: Any, effects: bool = False) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return here.builder.call(ir.InlineAsm(kind, text, constraints, side_effect=effects), values)


class Target(ABC):
    whole_kernel = False
    """Whether the function may use blocks and threads."""
    context: Any = None
    """Numba's, where its CUDA functions can be called."""
    module: Any
    faults: set[str]
    codes: set[int]
    """What the function may return for them."""
    written = 0
    """A bit for each array argument that the code may write."""
    atomics: bool

    def begin(self, kind: Any) -> Any:
        """A function in a new module."""
        self.module, self.faults, self.codes, self.atomics = self._module(), set(), set(), False
        function = ir.Function(self.module, kind, f"numbakern_user_{next(_names)}")
        function.attributes.add("alwaysinline")
        return function

    def report(self, fault: str, *details: Any) -> None:
        """End the block: leave the function, with a fault."""
        fault = fault.partition(" ")[0]
        self.faults.add(fault)
        self._report(fault, *details)
        self.codes.add(code := here.line * len(FAULTS) + list(FAULTS).index(fault) + 1)
        here.builder.ret(INT32(code))

    def unless_checked(self, outside: Any, index: Number, length: Number) -> Any:
        """The condition under which an index is a fault."""
        return outside

    def narrowest(self, low: int, high: int) -> Any:
        """The type in which to compare integers of that range."""
        return INT64

    def bound(self, constant: Any) -> Any:
        """A constant of that type, to compare with."""
        return constant

    def pointer(self, address: Any) -> Any:
        return here.builder.inttoptr(address, POINTER)

    def constant(self, contents: bytes, space: int = 0) -> Any:
        kind = ir.ArrayType(BYTE, len(contents) + 1)
        variable = ir.GlobalVariable(self.module, kind, f"numbakern_table_{next(_names)}", space)
        variable.initializer, variable.align = kind(bytearray(contents + b"\0")), 16
        variable.linkage, variable.global_constant = "internal", True
        return (here.builder.addrspacecast if space else here.builder.bitcast)(variable, POINTER)

    def allocate(self, space: str, dtype: DType, count: int, alignment: int) -> tuple[Any, Number | None]:
        """The address, and the bytes there if the launch decides them."""
        memory = here.variable(ir.ArrayType(memory_type(dtype), count))
        memory.align = alignment
        return here.builder.bitcast(memory, POINTER), None

    def from_half(self, bits: Any, dtype: DType) -> Any:
        if dtype == dtypes.FLOAT16:
            return self._from_float16(bits)
        return here.builder.bitcast(here.builder.shl(here.builder.zext(bits, INT32), INT32(16)), FLOAT)

    def to_half(self, value: Any, dtype: DType) -> Any:
        if dtype == dtypes.FLOAT16:
            return self._to_float16(value)
        builder = here.builder
        word = builder.bitcast(value, INT32)  # to the nearest, ties to even, in a way that sm_75 has too
        odd = builder.and_(builder.lshr(word, INT32(16)), INT32(1))
        rounded = builder.trunc(builder.lshr(builder.add(builder.add(word, INT32(0x7FFF)), odd), INT32(16)), INT16)
        return builder.select(builder.fcmp_unordered("uno", value, value), INT16(0x7FFF), rounded)

    def print(self, items: tuple[Any, ...]) -> None:
        formats, values = [], []
        for item in items:
            if isinstance(item, str):
                formats.append(item.replace("%", "%%"))
            elif (x := number(item)).kind in "bi":
                formats.append("%llu" if x.low >= 0 else "%lld")
                values.append(settled(x).value)
            else:
                formats.append("%f")
                values.append(as_real(x, DOUBLE))
        self._print(self.constant(" ".join(formats).encode() + b"\n"), values)

    @abstractmethod
    def math(self, name: str, *values: Any) -> Any:
        """A function of the C library, or `mul`: a product that is rounded, and so never fused with a sum."""

    @abstractmethod
    def _module(self) -> Any: ...
    @abstractmethod
    def _report(self, fault: str, *details: Any) -> None: ...
    @abstractmethod
    def _print(self, text: Any, values: list[Any]) -> None: ...
    @abstractmethod
    def _from_float16(self, bits: Any) -> Any: ...
    @abstractmethod
    def _to_float16(self, value: Any) -> Any: ...


class Gpu(Target):
    def __init__(self, whole_kernel: bool = False) -> None:
        self.whole_kernel, shared = whole_kernel, cuda_target.target_context
        self.context = shared.subtarget(fndesc=SimpleNamespace(call_conv=callconv.CUDACallConv(shared)))
        self.library = shared.codegen().create_library("user")

    def _module(self) -> Any:
        return self.library.create_ir_module("user")

    def math(self, name: str, *values: Any) -> Any:
        single = values[0].type == FLOAT
        if name == "mul":
            return here.external(f"llvm.nvvm.mul.rn.{'f' if single else 'd'}", values[0].type, *values)
        return here.external(f"__nv_{name}{'f' * single}", values[0].type, *values)

    def _report(self, fault: str, *details: Any) -> None:
        """As `tiles.status.report`. `frontend` gives the kernel each parameter that is named here."""
        text = (
            f"{{ .reg .b64 slot, word; ld.param.u64 slot, [{FAULT_PARAMETER}{fault}]; "
            f"st.global.v2.b64 [slot], {{$0, $1}}; and.b64 word, slot, {-STATUS_BYTES}; st.global.b64 [word], slot; }}"
        )
        _assembly(text, "l,l", ir.VoidType(), *(details or (INT64(here.line), INT64(0))), effects=True)

    def pointer(self, address: Any) -> Any:
        return here.builder.addrspacecast(here.builder.inttoptr(address, BYTE.as_pointer(_GLOBAL_SPACE)), POINTER)

    def constant(self, contents: bytes, space: int = _GLOBAL_SPACE) -> Any:
        return super().constant(contents, space)

    def allocate(self, space: str, dtype: DType, count: int, alignment: int) -> tuple[Any, Number | None]:
        if space != "shared":
            return super().allocate(space, dtype, count, alignment)
        kind = ir.ArrayType(memory_type(dtype), count)
        variable = ir.GlobalVariable(self.module, kind, f"numbakern_shared_{next(_names)}", _SHARED_SPACE)
        variable.align, nbytes = max(alignment, 16), None
        if count:
            variable.initializer = kind(ir.Undefined)
        else:
            variable.linkage, size = "external", _assembly("mov.u32 $0, %dynamic_smem_size;", "=r", INT32)
            nbytes = integer(here.builder.zext(size, INT64), 0, 2**31)
        return here.builder.addrspacecast(variable, POINTER), nbytes

    def _print(self, text: Any, values: list[Any]) -> None:
        packed = here.variable(ir.LiteralStructType([value.type for value in values] or [INT64]))
        for i, value in enumerate(values):
            here.builder.store(value, here.builder.gep(packed, [INT32(0), INT32(i)]))
        here.external("vprintf", INT32, text, here.builder.bitcast(packed, POINTER))

    def _from_float16(self, bits: Any) -> Any:
        return _assembly("cvt.f32.f16 $0, $1;", "=f,h", FLOAT, bits)

    def _to_float16(self, value: Any) -> Any:
        return _assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", INT16, value)


class Cpu(Target):
    """The function's last parameter is where a faulty index and its length go."""

    def narrowest(self, low: int, high: int) -> Any:
        """A vector holds more of a narrow one."""
        return next((kind for kind in (INT16, INT32) if max(-low, high) < 1 << kind.width - 1), INT64)

    def bound(self, constant: Any) -> Any:
        """LLVM would widen a comparison again if it knew the constant."""
        if constant.type == INT64:
            return constant
        name = f"numbakern_bound_{constant.type}_{constant.constant}"
        variable = self.module.globals.get(name) or ir.GlobalVariable(self.module, constant.type, name)
        variable.initializer, variable.linkage, variable.global_constant = constant, "weak", True
        return here.builder.load(variable)

    def _module(self) -> Any:
        self.lengths: set[int] = set()
        """The places of the parameters that the first parameter must be less than."""
        module = ir.Module("user")
        module.triple = binding.get_process_triple()
        return module

    def unless_checked(self, outside: Any, index: Number, length: Number) -> Any:
        parameters = here.builder.function.args
        if index.value is not parameters[0] or not isinstance(length.value, ir.Argument):
            return outside
        self.lengths.add(parameters.index(length.value))
        return here.builder.select(parameters[-2], BIT(0), outside)

    def math(self, name: str, *values: Any) -> Any:
        kind = values[0].type
        if name == "mul":
            return here.builder.fmul(*values)
        if name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "fma"):
            return here.external(f"llvm.{name}.{kind.intrinsic_name}", kind, *values)
        result = here.external(name + "f" * (kind == FLOAT), kind, *values)
        if name != "frexp":
            result.callee.attributes.add("readnone")
            result.callee.attributes.add("nounwind")
        return result

    def _report(self, fault: str, *details: Any) -> None:
        for i, value in enumerate(details):
            here.builder.store(value, here.builder.gep(here.builder.function.args[-1], [INT64(i)]))

    def _print(self, text: Any, values: list[Any]) -> None:
        kind = ir.FunctionType(INT32, [POINTER], var_arg=True)
        here.builder.call(
            self.module.globals.get("printf") or ir.Function(self.module, kind, "printf"), [text, *values]
        )
        here.external("fflush", INT32, POINTER(None))

    def _from_float16(self, bits: Any) -> Any:
        """With integers, since not every CPU converts. A product by 2¹¹² moves the exponent, of subnormals too."""
        builder = here.builder
        word = builder.zext(bits, INT32)
        size = builder.shl(builder.and_(word, INT32(0x7FFF)), INT32(13))
        finite = builder.bitcast(builder.fmul(builder.bitcast(size, FLOAT), FLOAT(2.0**112)), INT32)
        special = builder.icmp_unsigned(">=", size, INT32(0x7C00 << 13))
        size = builder.select(special, builder.or_(size, INT32(0x7F800000)), finite)
        return builder.bitcast(builder.or_(size, builder.shl(builder.and_(word, INT32(0x8000)), INT32(16))), FLOAT)

    def _to_float16(self, value: Any) -> Any:
        builder = here.builder
        word, size = builder.bitcast(value, INT32), self.math("fabs", value)
        bits = builder.bitcast(size, INT32)
        odd = builder.and_(builder.lshr(bits, INT32(13)), INT32(1))
        normal = builder.lshr(builder.add(builder.add(bits, INT32(0xFFF - (112 << 23))), odd), INT32(13))
        subnormal = builder.sub(builder.bitcast(builder.fadd(size, FLOAT(0.5)), INT32), INT32(0x3F000000))
        half = builder.select(builder.fcmp_ordered("<", size, FLOAT(2.0**-14)), subnormal, normal)
        half = builder.select(builder.fcmp_ordered(">=", size, FLOAT(65536)), INT32(0x7C00), half)
        half = builder.select(builder.fcmp_unordered("uno", size, size), INT32(0x7E00), half)
        return builder.trunc(builder.or_(half, builder.and_(builder.lshr(word, INT32(16)), INT32(0x8000))), INT16)

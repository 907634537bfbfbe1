"""What kernels need that neither Numba nor a PTX statement gives: registers, unrolling and the target's number."""

import functools
import re
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.np import numpy_support

from numbakern.compiler.primitive import Primitive, Site

_UNROLL, _ARCHITECTURE, _SHARED = "numbakern_unroll", "numbakern_architecture", "numbakern_shared"
_INT32 = ir.IntType(32)
_SHARED_SPACE = 3
_FIRST_LOOP_ID = 900_000  # above any metadata number of Numba's


def _registers_type(count: Any, dtype: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        raise TypingError("The count of `registers` must be known when compiling")
    return types.CPointer(dtype.dtype)


def _allocate(site: Site, count: int, kind: Any) -> Any:
    element = site.context.get_data_type(kind)
    with site.builder.goto_entry_block():
        storage = site.builder.alloca(ir.ArrayType(element, max(count, 1)))
    storage.align = 16
    return site.builder.bitcast(storage, element.as_pointer())


def _emit_registers(site: Site) -> Any:
    return _allocate(site, site.types[0].literal_value, site.types[1].dtype)


@functools.lru_cache(256)
def registers_of(count: int, dtype: Any) -> Primitive:
    kind = numpy_support.from_dtype(np.dtype(dtype))
    return Primitive("registers", lambda: types.CPointer(kind), lambda site: _allocate(site, count, kind))


def _at_type(tensor: Any, *indices: Any) -> Any:
    if len(indices) > len(tensor[1]):
        raise TypingError(f"`at` was given {len(indices)} indices for a tensor of {len(tensor[1])} axes")
    return types.int64


def _emit_at(site: Site) -> Any:
    builder, tensor = site.builder, site.values[0]
    address = builder.extract_value(tensor, 0)
    for axis in range(len(site.values) - 1):
        offset = builder.mul(site.cast(1 + axis, types.int64), builder.extract_value(tensor, [1, axis]), flags=["nsw"])
        address = builder.add(address, offset, flags=["nsw"])
    return address


def _reinterpreted_type(value: Any, dtype: Any) -> Any:
    return types.CPointer(dtype.dtype) if isinstance(value, types.CPointer) else dtype.dtype


def _emit_reinterpret(site: Site) -> Any:
    return site.builder.bitcast(site.values[0], site.context.get_value_type(_reinterpreted_type(*site.types)))


def _emit_shared_memory(site: Site) -> Any:
    module = site.builder.module
    if _SHARED not in module.globals:
        variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), _SHARED, _SHARED_SPACE)
        variable.linkage, variable.align = "external", 1024
    return site.builder.ptrtoint(module.globals[_SHARED], _INT32)


def _emit_unrolled(site: Site) -> Any:
    _marker(site.builder, _UNROLL)
    make_range = site.context.get_function(range, types.range_state64_type(types.int64))
    return make_range(site.builder, [site.cast(0, types.int64)])


registers = Primitive("registers", _registers_type, _emit_registers)
part = Primitive(
    "part", lambda array, start: array, lambda site: site.builder.gep(site.values[0], [site.cast(1, types.int64)])
)
at = Primitive("at", _at_type, _emit_at)
reinterpret = Primitive("reinterpret", _reinterpreted_type, _emit_reinterpret)
shared_memory = Primitive("shared_memory", lambda: types.int32, _emit_shared_memory)
architecture = Primitive("architecture", lambda: types.int32, lambda site: _marker(site.builder, _ARCHITECTURE))
unrolled = Primitive("unrolled", lambda count: types.range_state64_type, _emit_unrolled)


def _marker(builder: Any, name: str) -> Any:
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT32, []), name), [])


def finish_module(text: str, target: int) -> str:
    """Resolve the markers in a module's LLVM text. Numba reuses a device function's text for every target."""
    text = re.sub(rf'call i32 @"{_ARCHITECTURE}"\(\)', f"add i32 0, {target}", text)
    if _UNROLL not in text:
        return text
    loops = 0

    def mark_loops(function: re.Match[str]) -> str:
        nonlocal loops
        body = function[0]
        for head in _unrolled_heads(body):
            loops += 1
            # The mark is on the branch back to the head. If that block were empty, LLVM would fold it into the end of
            # an inner loop, and lose the mark when it unrolls that one.
            marked = rf'  call void asm sideeffect "", ""()\n\g<0>, !llvm.loop !{_FIRST_LOOP_ID + loops}'
            body = re.sub(rf'^ *br .*label %"{head}".*', marked, body, flags=re.M)
        return re.sub(rf'^ *\S+ = call i32 @"{_UNROLL}"\(\).*', "", body, flags=re.M)

    text = re.sub(r"^define .*?^}", mark_loops, text, flags=re.M | re.S)
    identities = range(_FIRST_LOOP_ID + 1, _FIRST_LOOP_ID + loops + 1)
    lines = [f"!{identity} = distinct !{{!{identity}, !{_FIRST_LOOP_ID}}}" for identity in identities]
    return "\n".join([text, f'!{_FIRST_LOOP_ID} = !{{!"llvm.loop.unroll.full"}}', *lines])


def _unrolled_heads(function: str) -> list[str]:
    """A loop's head is the first of Numba's own blocks, B0, B1, ..., that control reaches after its marker."""
    _, *pieces = re.split(r'^"?([\w.-]+)"?:$', function, flags=re.M)
    blocks = dict(zip(pieces[::2], pieces[1::2], strict=True))
    heads = []
    for name in (name for name, text in blocks.items() if _UNROLL in text):
        reached = [name]
        for block in reached:
            terminator = blocks[block].rstrip("}\n ").rpartition("\n")[2]
            following = re.findall(r'label %"([^"]+)"', terminator)
            if head := next((label for label in following if re.fullmatch(r"B\d+", label)), None):
                heads.append(head)
                break
            reached += [label for label in following if label not in reached]
    return heads

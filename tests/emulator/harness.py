"""Run a few lines of PTX as a kernel, on whichever device is current."""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from numbakern.base.launch import Geometry, Pointer, TensorLayout
from numbakern.compiler.assembler import assemble
from numbakern.runtime import backends

SHARED_ALIGNMENT = 1024

_KERNEL = """.version 8.4
.target {architecture}
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
{module}
.visible .entry probe({parameters}) {directives}
{{
.reg .pred %p<8>;
.reg .b16 %h<16>;
.reg .b32 %r<160>, %thread, %lane, %block, %id, %shared;
.reg .b64 %d<24>;
mov.u32 %thread, %tid.x;
mov.u32 %lane, %laneid;
mov.u32 %block, %ctaid.x;
mov.u32 %id, %ntid.x;
mad.lo.u32 %id, %id, %block, %thread;
mov.u32 %shared, dynamic;
add.u32 %shared, %shared, 1023;
and.b32 %shared, %shared, -1024;
{prologue}
{body}
ret;
}}
"""


class Mapped(NamedTuple):
    """An array that the kernel gets as a tensor map."""

    array: np.ndarray
    box: tuple[int, ...]
    """Innermost first."""
    swizzle: int = 0
    round_to_tf32: bool = False
    row_length: int | None = None
    """Leave the rest of each row out of the tensor."""

    @property
    def layout(self):
        shape = (self.row_length or self.array.shape[-1], *self.array.shape[-2::-1])
        strides = self.array.strides[-2::-1]
        return TensorLayout(self.array.itemsize, shape, strides, self.box, self.swizzle, self.round_to_tf32)


def source(body, architecture, buffers, module="", directives=""):
    """A kernel in which `%x` is the address of buffer `x`, and `%my_x` that of its row number `%id`."""
    parameters, prologue = [], []
    for name, buffer in buffers.items():
        prologue.append(f".reg .b64 %{name}, %my_{name};")
        if isinstance(buffer, Mapped):
            parameters.append(f".param .align 64 .b8 {name}_[128]")
            prologue.append(f"mov.u64 %{name}, {name}_; cvta.param.u64 %{name}, %{name};")
        else:
            parameters.append(f".param .u64 {name}_")
            prologue.append(f"ld.param.u64 %{name}, [{name}_];")
            prologue.append(f"mad.wide.u32 %my_{name}, %id, {buffer[0].nbytes}, %{name};")
    return _KERNEL.format(
        architecture=architecture,
        module=module,
        parameters=", ".join(parameters),
        directives=directives,
        prologue="\n".join(prologue),
        body=body,
    )


assembled = cache(assemble)


def needs(major, minor=0):
    if backends.device().hardware.capability < (major, minor):
        pytest.skip(f"needs sm_{major}{minor}")


def needs_hopper():
    if not backends.device().hardware.hopper:
        pytest.skip("needs sm_90a")


def launch(binary, geometry, arguments, arrays):
    """Upload `arrays`, which `Pointer` arguments name by position, run the kernel and download them again."""
    device = backends.device()
    storages = [device.allocate(array.nbytes, 0) for array in arrays]
    for storage, array in zip(storages, arrays, strict=True):
        device.upload(storage, np.ascontiguousarray(array).reshape(-1).view(np.uint8), 0)
    addresses = [storage.address for storage in storages]
    device.run([device.bind(binary, geometry, arguments)], addresses, 0, storages, storages)
    return [
        np.array(device.download(storage, storage.address, array.nbytes, 0)).view(array.dtype).reshape(array.shape)
        for storage, array in zip(storages, arrays, strict=True)
    ]


def run(body, threads=32, blocks=1, shared=0, cluster=1, module="", directives="", **buffers):
    """Launch `body` with `shared` aligned bytes at `%shared`, and return what each buffer then holds."""
    architecture = backends.device().hardware.architecture
    codes = tuple("128s" if isinstance(buffer, Mapped) else "Q" for buffer in buffers.values())
    binary = assembled(source(body, architecture, buffers, module, directives), "probe", architecture, codes)
    arguments = [Pointer(slot, 0, getattr(buffer, "layout", None)) for slot, buffer in enumerate(buffers.values())]
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), shared and shared + SHARED_ALIGNMENT, cluster)
    results = launch(binary, geometry, arguments, [getattr(buffer, "array", buffer) for buffer in buffers.values()])
    return SimpleNamespace(**dict(zip(buffers, results, strict=True)))


def apply(text, dtype, *operands):
    """Run `opcode d, a, b, ...` on each element. Text with operands names them `{0}`, `{1}` and so on, `d` first."""
    buffers = {f"x{i}": array for i, array in enumerate((np.zeros(len(operands[0]), dtype), *operands))}
    names = [f"%{ {2: 'h', 4: 'r', 8: 'd'}[array.itemsize] }{i}" for i, array in enumerate(buffers.values())]
    loads = [f"ld.global.b{8 * x.itemsize} {names[i]}, [%my_x{i}];" for i, x in enumerate(operands, 1)]
    statement = text.format(*names) if " " in text else f"{text} {', '.join(names)};"
    store = f"st.global.b{8 * np.dtype(dtype).itemsize} [%my_x0], {names[0]};"
    assert len(operands[0]) % 32 == 0
    return run("\n".join([*loads, statement, store]), blocks=len(operands[0]) // 32, **buffers).x0


def registers(count, first=0, prefix="%r"):
    return "{" + ", ".join(f"{prefix}{first + i}" for i in range(count)) + "}"


def load_row(name, count, first=0, prefix="%r"):
    """Load this thread's row of a buffer into consecutive registers."""
    size = 8 if prefix == "%d" else 4
    return "".join(f"ld.global.b{8 * size} {prefix}{first + i}, [%my_{name}+{size * i}];\n" for i in range(count))


def store_row(name, count, first=0, prefix="%r"):
    size = 8 if prefix == "%d" else 4
    return "".join(f"st.global.b{8 * size} [%my_{name}+{size * i}], {prefix}{first + i};\n" for i in range(count))


def copy_words(name, nbytes, to_shared):
    """The whole block copies a buffer to the start of shared memory, or from there."""
    move = "ld.global.b32 v, [g]; st.shared.b32 [s], v;" if to_shared else "ld.shared.b32 v, [s]; st.global.b32 [g], v;"
    return f"""{{ .reg .b32 i, n, s, v; .reg .b64 g; .reg .pred p;
        mov.u32 i, %thread; mov.u32 n, %ntid.x;
        NEXT: setp.ge.u32 p, i, {nbytes // 4}; @p bra DONE;
        mad.wide.u32 g, i, 4, %{name}; mad.lo.u32 s, i, 4, %shared; {move}
        add.u32 i, i, n; bra NEXT;
        DONE: }}
    """


def wait_for(barrier, parity=0):
    return f"{{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [{barrier}], {parity}; @!p bra W; }}\n"


def swizzle_rows(rows, span):
    """Rows of `span` bytes as a swizzle stores them: 16-byte chunks change places by their 128-byte line's number."""
    chunks = np.ascontiguousarray(rows).view(np.uint8).reshape(-1, max(span, 16) // 16, 16)
    stored = np.empty_like(chunks)
    for row in range(len(chunks)):
        for chunk in range(chunks.shape[1]):
            stored[row, chunk ^ (row * span // 128 % chunks.shape[1])] = chunks[row, chunk]
    return stored.reshape(-1)

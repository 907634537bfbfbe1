"""The addresses of a `SharedLayout`'s buffers, in a kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from numbakern.base.shared_layout import Buffer, SharedLayout
from numbakern.compiler.language import Static, device, i32, shared_memory


@dataclass(frozen=True)
class SharedMemory(Static):
    """`smem.q()` is the address of the buffer `q`, and `smem.k(stage)` that of one copy of a repeated buffer."""

    layout: SharedLayout

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("_") or name not in self.layout.buffers:
            raise AttributeError(f"the layout has no buffer {name}")
        return _address_of(self.layout[name])


@functools.lru_cache(1024)
def _address_of(buffer: Buffer) -> Callable[..., int]:
    start, _, copies, stride, offset = buffer

    @device
    def single() -> int:
        return i32(shared_memory() + start)

    @device
    def repeated(index: int) -> int:
        return i32(shared_memory() + start + index * stride) + offset

    return single if copies is None else repeated

"""Gathers as elementwise functions: indices become offsets in bytes, and the last of them is read from."""

from typing import Any

from numbakern.compiler.language import device, i64, u64
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.elements import Elements

_OUTSIDE = -(2**62)
"""The offset once any index was out of range. No real one is so far."""


@device
def advance(offset: int, index: int, length: int, stride: int) -> int:
    position = i64(index) + (length if index < 0 else 0)
    return offset + position * stride if u64(position) < u64(length) and offset != _OUTSIDE else _OUTSIDE


def build(config: ElementwiseConfig) -> Any:
    elements = Elements(config.results[0])

    @device
    def read(address: int, offset: int, index: int, length: int, stride: int) -> Any:
        offset = advance(offset, index, length, stride)
        return elements.read(address + offset) if offset != _OUTSIDE else elements.value(0)

    return elementwise_kernel(config, read if config.operation == "read" else advance)

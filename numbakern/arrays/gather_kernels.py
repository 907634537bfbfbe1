"""Gathers as elementwise functions: indices become offsets in bytes, and the last of them is read from."""

from typing import Any

from numbakern.compiler.language import device, i64, u64
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.elements import Elements
from numbakern.tiles.status import report

_OUTSIDE = -(2**62)
"""The offset once any index was out of range. No real one is so far."""
_LARGEST = 2**63 - 1


def build(config: ElementwiseConfig) -> Any:
    """The last operand, `otherwise`, is the fill value if there is one, and else the fault to report."""
    elements = Elements(config.results[0])
    reads, fills = config.operation != "advance", config.operation == "fill"
    unsigned = config.sources[-4].given.kind == "u"

    @device
    def advance(offset: int, index: int, length: int, stride: int, otherwise: Any) -> int:
        position = i64(index) + (length if index < 0 else 0)
        inside = u64(position) < u64(length)
        if not fills:  # noqa: SIM102 (the outer test is folded away)
            if not inside:
                report(otherwise, _LARGEST if unsigned and i64(index) < 0 else i64(index), length)
        return offset + position * stride if inside and offset != _OUTSIDE else _OUTSIDE

    @device
    def read(address: int, offset: int, index: int, length: int, stride: int, otherwise: Any) -> Any:
        offset = advance(offset, index, length, stride, otherwise)
        if offset != _OUTSIDE:
            return elements.read(address + offset)
        return otherwise if fills else elements.value(0)

    return elementwise_kernel(config, read if reads else advance)

"""Gathers as elementwise functions: `out = load(address + sum(index * stride))`, with a term for each index array.

A launch of `advance` adds one term to an array of byte offsets, and `read` adds the last and loads. The load waits for
its index, so whatever lies between the two costs bandwidth. Indices out of range are therefore reported afterwards.
For a scatter the last term is added by `slot`, or by `id`, for which a negative index is out of range.
"""

from typing import Any

from numbakern.compiler.language import device, i64, u64
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.elements import Elements
from numbakern.tiles.status import report

_OUTSIDE = -(2**62)
"""The offset once any index was out of range. No real one is so far."""
_LARGEST = 2**63 - 1


@device
def advance(offset: int, index: int, length: int, stride: int, otherwise: Any) -> int:
    position = i64(index) + (length if index < 0 else 0)
    return offset + position * stride if u64(position) < u64(length) and offset != _OUTSIDE else _OUTSIDE


def build(config: ElementwiseConfig) -> Any:
    """The last operand, `otherwise`, is the fill value if there is one, and else the fault to report."""
    elements, fills = Elements(config.results[0]), config.operation == "fill"
    unsigned = config.sources[-4].given.kind == "u"
    wraps = not unsigned and config.operation != "id"

    @device
    def read(address: int, offset: int, index: int, length: int, stride: int, otherwise: Any) -> Any:
        offset = advance(offset, index, length, stride, otherwise)
        if offset != _OUTSIDE:
            return elements.read(address + offset)
        return otherwise if fills else elements.value(0)

    @device
    def check_advance(offset: int, index: int, length: int, stride: int, fault: int) -> None:
        """It tests the index afresh, since keeping each 64-bit position in registers would lower occupancy."""
        negatives = u64(length if wraps else 0)
        if u64(i64(index)) + negatives >= u64(length) + negatives:
            report(fault, _LARGEST if unsigned and i64(index) < 0 else i64(index), length)

    @device
    def check_read(address: int, offset: int, index: int, length: int, stride: int, fault: int) -> None:
        check_advance(offset, index, length, stride, fault)

    @device
    def slot(offset: int, index: int, length: int, stride: int, fault: int) -> int:
        return max(advance(offset, index, length, stride, fault), -1) if wraps or index >= 0 else -1

    if config.operation in ("advance", "slot", "id"):
        return elementwise_kernel(config, advance if config.operation == "advance" else slot, check_advance)
    return elementwise_kernel(config, read, None if fills else check_read)

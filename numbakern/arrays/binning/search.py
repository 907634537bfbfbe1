"""Binary search of a sorted array, as an elementwise function of the value that is sought."""

from typing import Any

from numbakern.arrays.sort.keys import precedes
from numbakern.compiler.language import device
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.elements import Elements


def build(config: ElementwiseConfig) -> Any:
    """The operation is the side, or "bin": the number of a histogram's bin, or -1 outside them all."""
    edges, left, bins = Elements(config.sources[0].given), config.operation == "left", config.operation == "bin"
    before = precedes(edges.dtype)

    @device
    def search(value: Any, address: int, length: int) -> int:
        low, high = 0, length
        while low < high:
            middle = (low + high) >> 1
            edge = edges.read(address + middle * edges.size)
            if before(edge, value) if left else not before(value, edge):
                low = middle + 1
            else:
                high = middle
        if bins:  # the last bin includes its right edge
            last = edges.read(address + (length - 1) * edges.size)
            return low - 1 if low < length else length - 2 if value == last else -1
        return low

    return elementwise_kernel(config, search)

"""Binary search of a sorted array, as an elementwise function of the value that is sought."""

from typing import Any

from numbakern.arrays.sort.keys import precedes
from numbakern.compiler.language import device
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.elements import Elements


def build(config: ElementwiseConfig) -> Any:
    """The operations are those of `plans.record_search`."""
    edges, bins, runs = Elements(config.sources[0].given), config.operation == "bin", config.operation == "run"
    members, inverts = config.operation in ("in", "not in"), config.operation == "not in"
    left = config.operation == "left" or members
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
        if members:
            return (edges.read(address + min(low, length - 1) * edges.size) == value) != inverts
        return low

    @device
    def search_position(own: int, address: int, length: int, first: int) -> int:
        return search((own - first) >> 3, address, length)

    return elementwise_kernel(config, search_position if runs else search)

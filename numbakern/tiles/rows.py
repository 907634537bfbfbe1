"""A matrix as a kernel's parameter."""

from typing import NamedTuple

from numbakern.compiler.parameters import I64, Address


class Rows(NamedTuple):
    """A matrix whose rows are contiguous. `call.lines.as_rows` makes one of any view."""

    address: Address
    stride: I64

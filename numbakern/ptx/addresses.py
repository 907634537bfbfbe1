"""Address arithmetic that the compiler would spell out in 64 bits."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

advanced: Callable[[int, int, int], int] = instruction("mad.wide.s32 $0, $2, $3, $1;", "l i i", "l", pure=True)
"""`advanced(address, count, stride)` is `address + count * stride`, for a count and a stride of 32 bits."""

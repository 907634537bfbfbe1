"""Agreeing on what to do: the lanes of a warp by a vote, and the blocks of a grid by a counter."""

from collections.abc import Callable

from numbakern.compiler.language import device, instruction

_any = instruction(
    "{ .reg .pred mine, some; setp.ne.u32 mine, $1, 0; vote.sync.any.pred some, mine, -1; selp.u32 $0, 1, 0, some; }",
    "r",
    "r",
)

draw_ticket: Callable[[int], int] = instruction(
    "{ .reg .pred first; .reg .u32 drawn; mov.u32 drawn, %laneid; setp.eq.u32 first, drawn, 0; "
    "@first atom.global.add.u32 drawn, [$1], 1; shfl.sync.idx.b32 $0, drawn, 0, 31, -1; }",
    "l",
    "i",
)
"""`draw_ticket(counter)`, by a whole warp: the value of an int32 in global memory, which goes up by one."""


@device
def any_lane(condition: bool) -> bool:
    """Whether it holds in any lane. Every lane must take part."""
    return _any(condition) != 0

"""A store under a condition, without the branch that would split a loop into blocks that cannot be interleaved."""

from collections.abc import Callable

from numbakern.compiler.language import Registers, instruction

_KINDS = {2: ("b16", "h"), 4: ("b32", "r"), 8: ("f64", "d")}


def store_if(nbytes: int) -> Callable[[int, Registers, bool], None]:
    """`store(address, registers, condition)` of 2, 4 or 8 bytes of global memory."""
    kind, letter = _KINDS[nbytes]
    text = f"{{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; @wanted st.global.{kind} [$0], $1; }}"
    return instruction(text, f"l 1{letter} r")

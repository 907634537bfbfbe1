"""The `precision` argument of the ops that multiply matrices. All but the first are permissions to be less exact."""

from typing import Any

PRECISIONS = ("highest", "high", "tf32x3", "tf32")


def as_precision(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; expected one of {', '.join(PRECISIONS)}")
    return precision


def planes_for(precision: str) -> int:
    """The bfloat16 planes of each float32 operand that keep as many bits as `precision` promises."""
    return 2 if precision in ("high", "tf32") else 3

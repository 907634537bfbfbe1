"""Where a call's arrays share memory, and so which of them the kernels may use with no copy."""

from collections.abc import Sequence
from typing import Any

from numbakern.call.definition import Definition
from numbakern.runtime.array import Array, Signature, overlap
from numbakern.runtime.importing import Operand


def overwritten(op: Definition, operands: Sequence[Operand | None]) -> list[int]:
    """The operands that are only read, but lie in one that is changed. The kernels get copies of them."""
    updated = [x for index in op.updated if isinstance(x := operands[index], Array)]
    return [
        index
        for index, x in enumerate(operands)
        if index not in op.updated and isinstance(x, Array) and any(overlap(x, other) for other in updated)
    ]


def direct_targets(
    op: Definition, targets: Sequence[Operand | None], layouts: Sequence[Signature], operands: Sequence[Operand | None]
) -> list[Array | None]:
    """Each target that the kernels can write straight into, and None for each that gets a copy."""
    direct: list[Array | None] = []
    for target, layout in zip(targets, layouts, strict=True):
        others = [x for x in (*operands, *direct) if isinstance(x, Array)]
        direct.append(target if isinstance(target, Array) and takes(op, target, layout, others) else None)
    return direct


def takes(op: Definition, target: Array, result: Signature, others: Sequence[Any]) -> bool:
    """Whether the kernels can write a result straight into `target`, while they use the `others`."""
    if target._signature != result:  # it may differ only in strides that do not matter
        shape, _, dtype, _ = result
        if target.shape != shape or target.dtype != dtype or target._address & 15 or not target._dense:
            return False
    for other in others:
        if other is not None:
            same = other._address == target._address and other._signature == target._signature
            if not (op.elementwise and same) and overlap(other, target):
                return False
    return True

"""Keeping a value from the optimiser."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

settled: Callable[[int], int] = instruction("mov.b64 $0, $1;", "l", "l")
"""An int64, worked out here and once. NVVM otherwise rebuilds an address from its terms in each branch that uses it."""

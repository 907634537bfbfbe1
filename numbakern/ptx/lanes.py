"""Further exchanges between the lanes of a warp. Every lane must take part."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

from_lane: Callable[[float, int], float] = instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f r", "f")
"""`from_lane(value, lane)`: that lane's float32."""

transpose_matrix: Callable[[int], int] = instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "r", "r")
"""Of 8×8 16-bit values, where lane `4 g + t` holds word t of row g."""

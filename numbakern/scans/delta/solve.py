"""The triangular solve of the WY form.

Under the delta rule and in RWKV-7, what a token writes depends on what the earlier ones of its chunk wrote:
`u = x + L u`, where L is strictly lower triangular. With the inverse of `I - L` at hand, `u` is one more product.
"""

from numbakern.compiler.language import Registers, device, f32, part, registers, unrolled
from numbakern.ptx.warp import lane, syncwarp
from numbakern.scans.chunked.layout import CHUNK, SOLVER_PITCH
from numbakern.scans.chunked.tiles import FRAGMENT, PAIR, QUAD, SINGLE, column_of, row_of


@device
def invert(matrix: Registers, scratch: int) -> None:
    """Replace a warp's fragments of L by those of the inverse. What is on or above L's diagonal is not read.

    It is forward substitution in float32, a column for each lane. A product of powers of L would take fewer steps,
    but cancels badly when keys are alike.
    """
    for i in unrolled(FRAGMENT // 2):
        PAIR.store(scratch + row_of(2 * i) * SOLVER_PITCH + 4 * column_of(2 * i), part(matrix, 2 * i))
    syncwarp()
    column, row, own = registers(CHUNK, f32), registers(CHUNK, f32), lane() & CHUNK - 1
    for t in unrolled(CHUNK):
        for quad in unrolled(CHUNK // 4):
            if 4 * quad < t:
                QUAD.load(part(row, 4 * quad), scratch + t * SOLVER_PITCH + 16 * quad)
        column[t] = f32(1) if own == t else f32(0)
        for s in unrolled(CHUNK):
            if s < t:
                column[t] += row[s] * column[s]
    syncwarp()
    if lane() < CHUNK:
        for t in unrolled(CHUNK):
            SINGLE.write(scratch + t * SOLVER_PITCH + 4 * own, column[t])
    syncwarp()
    for i in unrolled(FRAGMENT // 2):
        PAIR.load(part(matrix, 2 * i), scratch + row_of(2 * i) * SOLVER_PITCH + 4 * column_of(2 * i))

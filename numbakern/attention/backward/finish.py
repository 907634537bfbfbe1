"""The kernel that follows the Hopper one: from the float32 sums of a block of queries to its rows of dQ."""

from typing import Any

from numba import cuda

from numbakern.attention.backward.blocks import Blocks, Scratch
from numbakern.attention.backward.gradients import Gradient, Gradients
from numbakern.attention.backward.variants import PART_BYTES, PARTS, ROW_THREADS, STAGING_BYTES, RowsConfig
from numbakern.attention.flash.sequences import Schedule, Sequences
from numbakern.attention.flash.variants import Variant
from numbakern.base import dtypes
from numbakern.compiler.language import f32, part, registers, shared_memory, unrolled
from numbakern.ptx import memory, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP
from numbakern.tiles.elements import Elements

_COUNTER, _VECTOR = Elements(dtypes.INT32), Elements(dtypes.FLOAT32, 4, hints=memory.READ_ONCE)
_SIDE = wgmma.ROWS


def build(variant: Variant[RowsConfig]) -> Any:
    blocks, gradients = Blocks(variant.config.rows, variant.features.packed), Gradients(variant.features.dtype, _SIDE)
    stacked = variant.config.rows > _SIDE  # otherwise the parts lie side by side

    @cuda.jit(launch_bounds=ROW_THREADS)
    def attention_finish(dq: Gradient, scratch: Scratch, sequences: Sequences, schedule: Schedule) -> None:
        tile = blocks.locate(sequences, schedule, cuda.blockIdx.x)
        if tile.first_row >= tile.rows:
            return
        group, thread = divide(cuda.threadIdx.x, WARPGROUP)
        number = blocks.number(scratch, tile.batch, tile.head, tile.q_start, tile.first_row) * PARTS + group
        sums = registers(_SIDE // 2, f32)
        for i in unrolled(_SIDE // 8):
            _VECTOR.load(part(sums, 4 * i), scratch.sums + number * PART_BYTES + (i * WARPGROUP + thread) * 16)
        written = _COUNTER.read(scratch.turns + number * _COUNTER.size) > 0 if scratch.turns else True
        row, column = (_SIDE * group, 0) if stacked else (0, _SIDE * group)
        room = shared_memory() + (cuda.threadIdx.x >> 5) * STAGING_BYTES
        gradients.write(sums, dq, tile, (row + 16 * (thread >> 5), column), written, room)

    return attention_finish

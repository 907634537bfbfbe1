"""The screen before a small bf16x6 product, which could not afford both kernels: it looks for extreme operands.

    verdicts[block] = some element that the block reads is not 0, and is not within 2⁻⁴⁸ to 2⁴⁸ in magnitude

If there is one, the bf16x6 kernel exits at once and the plain one computes everything. With none, no product comes near
overflow or underflow. The blocks stride over the vectors of A, and then of B, which also brings them into L2.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, UINT8, UINT32
from numbakern.compiler.language import at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.gemm.dense.bf16x6_params import SCREEN_BLOCKS, SCREEN_LAYOUT, SCREEN_THREADS, ScreenedOperand
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, larger
from numbakern.tiles.shared import SharedMemory

_LOADS, _STRIDE = 2, SCREEN_BLOCKS * SCREEN_THREADS
_LEAST_BITS, _MOST_BITS = 127 - 48 << 23, 127 + 48 << 23
_vector, _verdict, _block_any = Elements(UINT32, 4), Elements(UINT8), Reduction(larger, INT32, SCREEN_THREADS)


def build(config: None) -> Any:
    smem = SharedMemory(SCREEN_LAYOUT)

    @cuda.jit(launch_bounds=SCREEN_THREADS)
    def gemm_bf16x6_screen(verdicts: Address, a: ScreenedOperand, b: ScreenedOperand) -> None:
        words, extreme = registers(8 * _LOADS, u32), False
        index = i64(cuda.blockIdx.x * SCREEN_THREADS + cuda.threadIdx.x)
        while index < max(a.vectors, b.vectors):
            for i in unrolled(_LOADS):
                _vector.fetch(part(words, 8 * i), _address(a, index + i * _STRIDE))
                _vector.fetch(part(words, 8 * i + 4), _address(b, index + i * _STRIDE))
            for i in unrolled(8 * _LOADS):
                bits = i32(words[i] & 0x7FFFFFFF)
                extreme |= (bits > _MOST_BITS) | ((bits < _LEAST_BITS) & (bits > 0))
            index += _LOADS * _STRIDE
        verdict = _block_any.in_block(i32(extreme), smem.votes())
        if cuda.threadIdx.x == 0:
            _verdict.write(verdicts + cuda.blockIdx.x, verdict)

    return gemm_bf16x6_screen


@device
def _address(operand: ScreenedOperand, index: int) -> int:
    """Past the end it is that of the last vector."""
    rest, vector = divide_wide(min(index, operand.vectors - 1), operand.row_vectors)
    batch, row = divide_wide(rest, operand.rows)
    return at(operand.tensor, batch, row) + vector * _vector.nbytes

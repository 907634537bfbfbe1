"""Reading caches of fp8. A code is widened to the dtype of q, which is exact, so all products are those of that dtype.

    s = (q @ k_codes.T) * k_scale,    acc_o = (p @ v_codes) * v_scale

Tensor cores that multiply in fp8 would round q and p to 3 bits or fewer, and keep too few bits of a long sum.
"""

from collections.abc import Callable
from dataclasses import dataclass

from numbakern.attention.kv_scales import KVScale
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, f32, part, registers, reinterpret, u32, unrolled
from numbakern.ptx import convert
from numbakern.ptx.bits import prmt
from numbakern.ptx.warp import shfl
from numbakern.quantization.small_floats import unpack_e4m3, unpack_e5m2
from numbakern.tiles.accumulator import quad_lane, quad_leader
from numbakern.tiles.elements import Elements

_SINGLE, _CODE = Elements(dtypes.FLOAT32), Elements(dtypes.UINT8)
_shfl_idx = shfl("idx", 8)


@device
def scale_of(scale: KVScale, kv_head: int) -> float:
    return _SINGLE.read(at(scale.heads, kv_head)) if scale.heads.address else scale.number


@dataclass(frozen=True)
class Fp8(Static):
    """Widens a word of four codes to `dtype`.

    `ldmatrix` moves pairs of bytes, so a lane gets four neighbouring columns of 16 where an MMA's fragment has the
    columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9. For K that is harmless, if q's columns are taken in the same order. For V
    it puts the even columns of the result before the odd ones, until `restore_columns`.
    """

    code: DType
    dtype: DType

    @device
    def widen(self, words: Registers, word: int) -> None:
        """The four values in order, as they lie in memory. For K, that is one fragment of B."""
        values = registers(4, f32)
        self._unpack(values, word)
        if self._half:
            words[0], words[1] = self._pair(values[0], values[1]), self._pair(values[2], values[3])
        else:
            self._four.pack(words, values)

    @device
    def read(self, address: int) -> float:
        """The value of one code in global memory."""
        values = registers(4, f32)
        self._unpack(values, u32(_CODE.read(address)))
        return values[0]

    @device
    def v_fragments(self, b: Registers, words: Registers) -> None:
        """Two fragments of B, for the even and the odd of 16 columns, from two transposed matrices of 8 keys each."""
        values = registers(4, f32)
        for i in unrolled(2):
            self._unpack(values, words[i])
            b[i], b[2 + i] = self._pair(values[0], values[2]), self._pair(values[1], values[3])

    @device
    def restore_columns(self, acc: Registers, columns: int) -> None:
        """Bring 16 rows of sums over `v_fragments` to an accumulator's order."""
        low, high, odd = registers(8, f32), registers(8, f32), quad_lane() & 1
        for tile in unrolled(columns // 16):
            own = part(acc, 8 * tile)
            _shfl_idx(low, own, quad_leader() + (quad_lane() >> 1))
            _shfl_idx(high, own, quad_leader() + (quad_lane() >> 1) + 2)
            for i in unrolled(4):
                source = (i & 2) + 4 * (i & 1)
                own[i], own[4 + i] = (low[source + 1], high[source + 1]) if odd else (low[source], high[source])

    @device
    def _pair(self, low: float, high: float) -> int:
        if self._bfloat16:  # a code has too few bits to be rounded
            return prmt(reinterpret(low, u32), reinterpret(high, u32), 0x7632)
        return convert.pack_float16(low, high)

    @property
    def _unpack(self) -> Callable[[Registers, int], None]:
        return unpack_e4m3 if self.code == dtypes.FP8_E4M3 else unpack_e5m2

    @property
    def _half(self) -> bool:
        return self.dtype in dtypes.HALVES

    @property
    def _bfloat16(self) -> bool:
        return self.dtype == dtypes.BFLOAT16

    @property
    def _four(self) -> Elements:
        return Elements(self.dtype, 4)

"""float64 products from int8 residues (Ozaki scheme II): the method, and what its kernels and its plan both read.

    A[m, k] = round(a[m, k] / 2^e[m]),  B[n, k] = round(b[n, k] / 2^e[n])    integers, with 2-norms of rows under 2⁶²
    R[i] = (A mod p[i]) @ (B mod p[i]).T mod p[i]                             16 int8 products, which are exact
    result[m, n] = 2^(e[m] + e[n]) * (the X with |X| < P / 2 and X = R[i] mod p[i]),    P = product of p[i]

Only the rounding to integers, and that of the result, lose anything. One more int8 product bounds |A| @ |B|.T from
below, and so certifies that the loss is small. What it cannot certify is computed in float64. The launches are:

| File | Step |
|---|---|
| `ozaki_norms.py` | The exponent e of each row |
| `ozaki_residues.py` | The 16 residues of each element, and its magnitude in 7 bits |
| `wgmma.py` or `mma.py` | The product of the magnitudes |
| `ozaki_certify.py` | Flags the strips of the result that are not certified |
| `wgmma.py` or `mma.py` | The 16 products, whose epilogue takes the residue |
| `ozaki_crt.py` | The Chinese remainder theorem, and the call's epilogue |
| `simt.py` | The flagged strips, in float64 |

The first six use integer and float32 arithmetic, as the cards that gain most have almost no float64 units.
Nothing here imports Numba.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import Tensor2
from numbakern.gemm.dense.bf16x6_params import STRIP_M, STRIP_N

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
"""They are coprime, and their product P is 2^125.4."""
NORM_BITS = 62
"""By the Cauchy-Schwarz inequality, no sum then exceeds 2¹²⁴, which is 0.39 P."""
LONGEST_K = 1 << 15
"""The K of one panel. Up to it, the int32 sums lie within 2²⁹."""

NORMS_ROWS, NORMS_ROW_THREADS = 8, 64
NORMS_LAYOUT = SharedLayout(sums=16 * NORMS_ROWS * NORMS_ROW_THREADS)
RESIDUES_ROWS, RESIDUES_ROW_THREADS, RESIDUES_K = 16, 16, 128
CERTIFY_WARPS = 4
CERTIFY_M, CERTIFY_N = CERTIFY_WARPS * STRIP_M, STRIP_N
CERTIFY_LAYOUT = SharedLayout(votes=4 * CERTIFY_WARPS)
CRT_THREADS, CRT_COLUMNS = 256, 4


@dataclass(frozen=True)
class OzakiConfig:
    """A product runs one panel at a time, so that its scratch memory is bounded. These are a panel's extents."""

    batch: int
    m: int
    n: int
    k: int


class RowScales(NamedTuple):
    """What is known of each row of an operand's panel. Each tensor is (batch, rows)."""

    exponent: Tensor2
    """The int32 e. It is huge for a row that holds inf or NaN."""
    weight: Tensor2
    """The float32 by which the row multiplies the other operand's rounding errors. See ozaki_certify.py."""
    inexact: Tensor2
    """An int32 that is not 0 if rounding the row to integers changed it."""

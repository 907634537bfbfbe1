"""float64 products from int8 residues (Ozaki scheme II): the method, where it pays, its panels and launches.

    A[m, k] = round(a[m, k] / 2^e[m]),  B[n, k] = round(b[n, k] / 2^e[n])    integers, with 2-norms of rows under 2⁶²
    R[i] = (A mod p[i]) @ (B mod p[i]).T mod p[i]                             16 int8 products, which are exact
    result[m, n] = 2^(e[m] + e[n]) * (the X with |X| < P / 2 and X = R[i] mod p[i]),    P = product of p[i]

Only the rounding to integers, and that of the result, lose anything. One more int8 product bounds |A| @ |B|.T from
below, and so certifies that the loss is small. What it cannot certify is computed in float64. The launches are:

| File | Step |
|---|---|
| `ozaki_split.py` | The exponent e of each row. Then the 16 residues of each element, and its magnitude in 7 bits |
| `wgmma.py` or `mma.py` | The product of the magnitudes |
| `ozaki_certify.py` | Flags the strips of the result that are not certified |
| `wgmma.py` or `mma.py` | The 16 products, whose epilogue takes the residue |
| `ozaki_crt.py` | The Chinese remainder theorem, and the call's epilogue |
| `simt.py` | The flagged strips, in float64 |

The first six use integer and float32 arithmetic, as the cards that gain most have almost no float64 units.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numbakern.base.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments, Tensor2
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense.bf16x6_plans import STRIP_M, STRIP_N, Flags, launch_redo
from numbakern.gemm.dense.dmma_plans import Dmma, DmmaConfig
from numbakern.gemm.dense.plans import DenseKernel, Mma, Operands, Problem, SimtConfig, cast, is_transposed
from numbakern.gemm.dense.wgmma_plans import Wgmma
from numbakern.gemm.params import Gate, Output, reduce_partials

if TYPE_CHECKING:
    import numbakern.gemm.dense.ozaki_certify
    import numbakern.gemm.dense.ozaki_crt
    import numbakern.gemm.dense.ozaki_split

_OZAKI_NORMS = KernelRef("ozaki_norms", lambda: numbakern.gemm.dense.ozaki_split.build_norms)
_OZAKI_RESIDUES = KernelRef("ozaki_residues", lambda: numbakern.gemm.dense.ozaki_split.build_residues)
_OZAKI_CERTIFY = KernelRef("ozaki_certify", lambda: numbakern.gemm.dense.ozaki_certify.build)
_OZAKI_CRT = KernelRef("ozaki_crt", lambda: numbakern.gemm.dense.ozaki_crt.build)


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


MOST_SCRATCH_BYTES = 2 << 30

_PLANES = len(MODULI)
_PANEL_LIMITS = tuple(1 << bits for bits in range(15, 9, -1))
_MOST_BATCH = 4096
_MOST_DEFEATED = 1.45
"""The most that the cost model lets a product cost if every strip is flagged, in times the plain kernel."""
_MOST_REDONE = 0.1
"""With a gate, the share of a panel's tiles beyond which the float64 tensor cores compute all of it."""


class Ozaki(Kernel[Problem, OzakiConfig]):
    scratch_hungry = True
    int8_kernel: ClassVar[DenseKernel[Any]]
    redo_tile: ClassVar[SimtConfig]
    """The tile in which flagged strips are computed."""
    float64_tile: ClassVar[DmmaConfig | None] = None
    """If float64 is about as fast as the residues, they are skipped for a panel with many flags, and `dmma` runs."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return None if problem.dtype == FLOAT64 else "it takes float64"

    def choose(self, problem: Problem, hardware: Hardware) -> OzakiConfig:
        return min(_panel_shapes(problem), key=lambda config: _seconds(problem, hardware, config))

    def launch(self, program: Program, problem: Problem, config: OzakiConfig, operands: Operands) -> None:
        a = self._prepare(program, problem, operands.a)
        b = a if operands.b is operands.a else self._prepare(program, problem, operands.b)
        work, k_ranges = _Workspace.of(program, problem, config), _ranges(problem.k, config.k)
        a_splitter, b_splitter = _Splitter(program, config, a, config.m), _Splitter(program, config, b, config.n)
        extents = (problem.batch, config.batch), (problem.n, config.n), (problem.m, config.m)
        for batches, columns, rows in itertools.product(*(_ranges(*each) for each in extents)):
            if problem.symmetric and rows.stop <= columns.start:
                continue
            output, lower = operands.output.part((batches, rows, columns)), problem.symmetric and rows == columns
            for index, k_range in enumerate(k_ranges):
                b_panel = b_splitter.panel((batches, columns, k_range))
                a_panel = b_panel if lower else a_splitter.panel((batches, rows, k_range))
                if len(k_ranges) == 1:
                    self._multiply(program, a_panel, b_panel, output, work)
                    continue
                # The middle one of three buffers takes each later panel of K. The sum so far moves from side to side.
                count, m, n = output.result.shape
                sums = _shaped(work.sums, 3 * count, m, n).reshape(3, count, m, n)
                self._multiply(program, a_panel, b_panel, Output(sums[min(index, 1)], FLOAT64), work)
                if index > 0:
                    terms, other = (sums[:2], sums[2]) if index & 1 else (sums[1:], sums[0])
                    target = output if index == len(k_ranges) - 1 else Output(other, FLOAT64)
                    reduce_partials(program, terms.reshape(2 * count, m, n), target, lower=lower)

    def _prepare(self, program: Program, problem: Problem, view: View) -> View:
        """An operand as the float64 kernels can read it, so that no panel needs a copy of its own."""
        if self.float64_tile is not None:
            return Dmma().prepare(program, problem, self.float64_tile, view)
        return cast(program, view, FLOAT64)

    def _multiply(self, program: Program, a: "_Split", b: "_Split", output: Output, work: "_Workspace") -> None:
        """Record one panel's product. If `a` and `b` are one object, only its lower triangle is needed."""
        (batch, m, n), lower = output.result.shape, a is b
        (_, padded_m, k), padded_n = a.magnitudes.shape, b.magnitudes.shape[1]
        tiles = ceil_div(m, CERTIFY_M) * ceil_div(n, CERTIFY_N)
        bounds = _shaped(work.bounds, batch, padded_m, padded_n)
        products = _shaped(work.products, batch * _PLANES, padded_m, padded_n)
        strips = _shaped(work.flags, batch, ceil_div(m, STRIP_M), ceil_div(n, STRIP_N))
        flags = Flags(strips=strips.tensor(), lower=lower)

        # The certificate. The counter stays negative while few tiles are flagged.
        few_flags = None
        if self.float64_tile is not None:
            few_flags = Gate(work.counter, -1)
            copies.fill(program, work.counter, -1 - int(_MOST_REDONE * batch * tiles / (1 + lower)))
        _launch_unsplit(program, self.int8_kernel, Operands(a.magnitudes, b.magnitudes, Output(bounds, INT32)))
        arguments = Arguments(
            flags=flags,
            counter=work.counter.address if few_flags else 0,
            bounds=bounds.tensor(),
            a=a.scales,
            b=b.scales,
            m=m,
            n=n,
            allowance=2.0 ** (2 * _step(k) - 52),
        )
        block, shared = 32 * CERTIFY_WARPS, CERTIFY_LAYOUT.nbytes
        program.launch(_OZAKI_CERTIFY, None, arguments, grid=(tiles, batch), block=block, shared=shared)

        # The products of the residues, and the result from those
        modular = Output(products, INT32, moduli=MODULI, gate=few_flags)
        _launch_unsplit(program, self.int8_kernel, Operands(a.residues, b.residues, modular))
        output = output._replace(gate=few_flags)
        arguments = Arguments(
            out=output.params,
            residues=products.reshape(batch, _PLANES, padded_m, padded_n).tensor(3),
            a=a.scales,
            b=b.scales,
            flags=flags,
        )
        grid = ceil_div(m * ceil_div(n, CRT_COLUMNS), CRT_THREADS), batch
        program.launch(_OZAKI_CRT, output.epilogue.narrowed(CRT_COLUMNS), arguments, grid=grid, block=CRT_THREADS)

        # In float64: the flagged strips, or else the whole panel
        operands = Operands(a.source, b.source, output)
        launch_redo(program, self.redo_tile, output.epilogue.narrowed(1), operands, flags, k)
        if self.float64_tile is not None:
            operands = operands._replace(output=output._replace(gate=Gate(work.counter, 1)))
            Dmma().launch(program, _problem(operands), self.float64_tile, operands)


class OzakiWgmma(Ozaki):
    name = "ozaki_wgmma"
    int8_kernel, float64_tile = Wgmma(), DmmaConfig(128, 128, 2, 4)
    redo_tile = SimtConfig(CERTIFY_M, CERTIFY_N, 8, 4, 4, 1)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return super().declines(problem, hardware) if hardware.hopper else "it needs compute capability 9.0"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.precision != "high":
            return 'this card\'s float64 is fast, and the precision is not "high"'
        return _too_small(problem, hardware, self.choose(problem, hardware), 1)


class OzakiMma(Ozaki):
    name = "ozaki_mma"
    int8_kernel = Mma()
    redo_tile = SimtConfig(STRIP_M, 32, 8, 4, 4, 1)  # slow float64 units keep up with no more

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.slow_float64:
            return "this card's float64 is as fast as 17 int8 products by mma.sync"
        # Data that defeats it pays for the residues, and for whole waves of small tiles in float64.
        block_m, block_n = self.redo_tile.block_m, self.redo_tile.block_n
        redone = round_up(problem.tiles(block_m, block_n), hardware.multiprocessors) * block_m * block_n
        most = _MOST_DEFEATED - redone / (problem.batch * problem.m * problem.n)
        return _too_small(problem, hardware, self.choose(problem, hardware), most)


# Panels


def _ranges(extent: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, extent, size)]


def _padded(config: OzakiConfig) -> tuple[int, int, int]:
    m, n = (round_up(rows, RESIDUES_ROWS) for rows in (config.m, config.n))
    return m, n, round_up(config.k, RESIDUES_K)


def _panel_shapes(problem: Problem) -> Iterator[OzakiConfig]:
    """The panels that cut the problem evenly, and whose scratch memory is within the bound."""

    def evenly(extent: int) -> list[int]:
        sizes = (round_up(ceil_div(extent, ceil_div(extent, limit)), 256) for limit in _PANEL_LIMITS)
        return list(dict.fromkeys(min(size, extent) for size in sizes))

    for shape in itertools.product(evenly(problem.m), evenly(problem.n), evenly(problem.k)):
        if problem.symmetric and shape[0] != shape[1]:
            continue
        m, n, k = _padded(OzakiConfig(1, *shape))
        sums = 24 * m * n * (shape[2] < problem.k)
        # The last two terms are the rows' scales and the flags, and 4 KiB is left for alignment.
        nbytes = (_PLANES + 1) * (m + n) * k + (_PLANES + 4) * m * n + sums + 12 * (m + n) + m * n // 256
        if most := min((MOST_SCRATCH_BYTES - 4096) // nbytes, _MOST_BATCH):
            yield OzakiConfig(ceil_div(problem.batch, ceil_div(problem.batch, most)), *shape)


# The cost model. Its rates are multiply-adds a second on one multiprocessor. Those of Hopper were measured on an
# H200. The others are the cards' peak rates for float64, and under half of theirs for int8.

_LAUNCHES_SECONDS = 40e-6


def _seconds(problem: Problem, hardware: Hardware, config: OzakiConfig) -> float:
    m, n, k = _padded(config)
    count_m, count_n, count_k = (ceil_div(problem.m, config.m), ceil_div(problem.n, config.n), ceil_div(problem.k, k))
    batches = ceil_div(problem.batch, config.batch)
    panels, share = batches * count_m * count_n * count_k, _share(problem)

    # The int8 products run in whole waves of tiles, each with an epilogue
    rate, block_n = (6.2e12, 256) if hardware.hopper else (0.42 * hardware.rates.int8 * hardware.clock, 128)
    tiles = config.batch * ceil_div(m, 128) * ceil_div(n, block_n)
    waves = sum(math.ceil(share * planes * tiles / hardware.multiprocessors) for planes in (1, _PLANES))
    products = panels * waves * 128 * block_n * (k + 384) / rate

    # The other passes run at the memory's speed
    a_splits = batches if count_m == count_k == 1 else panels
    b_splits = batches * count_n if count_k == 1 else panels
    nbytes = 33 * k * (a_splits * m + b_splits * n) + panels * m * n * (48 + 24 * (count_k > 1))
    return products + config.batch * share * nbytes / (0.7 * hardware.bandwidth) + panels * _LAUNCHES_SECONDS


def _share(problem: Problem) -> float:
    """The part of the result that is computed. Tiles on the diagonal make that of a symmetric one more than half."""
    return min(0.5 + 128 / problem.m, 1) if problem.symmetric else 1


def _too_small(problem: Problem, hardware: Hardware, config: OzakiConfig, most: float) -> str | None:
    """Why it does not pay, if it takes over `most` of the time of float64 arithmetic."""
    rate = hardware.multiprocessors * (220e9 if hardware.hopper else hardware.rates.float64 * hardware.clock)
    plain = problem.batch * problem.m * problem.n * problem.k / rate / (1 + problem.symmetric)
    if _seconds(problem, hardware, config) > most * plain:
        return "the matrices are too small to repay the passes over them"
    return None


# Scratch memory


class _Workspace(NamedTuple):
    """The flat buffers that every panel of the result uses in turn."""

    bounds: View
    products: View
    flags: View
    counter: View
    sums: View

    @classmethod
    def of(cls, program: Program, problem: Problem, config: OzakiConfig) -> "_Workspace":
        m, n, _ = _padded(config)
        return cls(
            bounds=program.scratch((config.batch * m * n,), INT32),
            products=program.scratch((config.batch * _PLANES * m * n,), UINT8),
            flags=program.scratch((config.batch * ceil_div(m, STRIP_M) * ceil_div(n, STRIP_N),), UINT8),
            counter=program.scratch((1,), INT32),
            sums=program.scratch((3 * config.batch * m * n if config.k < problem.k else 0,), FLOAT64),
        )


def _shaped(flat: View, count: int, rows: int, columns: int) -> View:
    return flat[: count * rows * columns].reshape(count, rows, columns)


# Launches


def _step(padded_k: int) -> int:
    """The exponent of the magnitudes' unit. The root mean square of a row is then 5 to 16 units."""
    return NORM_BITS - 4 - (padded_k.bit_length() - 1) // 2


class _Split(NamedTuple):
    """An operand's panel, and its planes of int8, which are padded with zeros."""

    source: View
    residues: View
    """(batch * 16, rows, K)."""
    magnitudes: View
    """(batch, rows, K)."""
    scales: RowScales


class _Splitter:
    """Splits an operand's panels into one piece of scratch memory. The last one is kept until another is wanted."""

    def __init__(self, program: Program, config: OzakiConfig, operand: View, rows: int) -> None:
        self._program, self._operand = program, operand
        self._rows = config.batch * round_up(rows, RESIDUES_ROWS)
        self._elements = self._rows * _padded(config)[2]
        self._key: tuple[slice, ...] = ()

    @functools.cached_property
    def _memory(self) -> tuple[View, View]:
        """A symmetric product of one panel never asks for that of A."""
        scratch = self._program.scratch
        return scratch(((_PLANES + 1) * self._elements,), INT8), scratch((3 * self._rows,), INT32)

    def panel(self, key: tuple[slice, ...]) -> _Split:
        if key != self._key:
            self._key, self._kept = key, _split(self._program, self._operand[key], *self._memory)
        return self._kept


def _split(program: Program, x: View, planes: View, statistics: View) -> _Split:
    (batch, rows, k), transposed = x.shape, is_transposed(x)
    padded_rows, padded_k = round_up(rows, RESIDUES_ROWS), round_up(k, RESIDUES_K)
    assert padded_k <= LONGEST_K
    exponent, weight, inexact = (_shaped(statistics, 3, batch, padded_rows)[i] for i in range(3))
    scales = RowScales(exponent=exponent.tensor(), weight=weight.view(FLOAT32).tensor(), inexact=inexact.tensor())
    planes = _shaped(planes, batch * (_PLANES + 1), padded_rows, padded_k)
    magnitudes, residues = planes[:batch], planes[batch:]
    source = {"scales": scales, "x": x.tensor(), "rows": rows, "k": k}
    program.launch(
        _OZAKI_NORMS,
        None,
        Arguments(**source, interleave=3 * transposed),
        grid=(padded_rows // NORMS_ROWS, batch),
        block=NORMS_ROWS * NORMS_ROW_THREADS,
        shared=NORMS_LAYOUT.nbytes,
    )
    arguments = Arguments(
        residues=residues.reshape(batch, _PLANES, padded_rows, padded_k).tensor(3),
        magnitudes=magnitudes.tensor(2),
        **source,
        interleave=2 * transposed,  # a warp reads 32 bytes of each k, and writes 64 of each row
        step=_step(padded_k),
    )
    program.launch(
        _OZAKI_RESIDUES,
        None,
        arguments,
        grid=(padded_rows // RESIDUES_ROWS * (padded_k // RESIDUES_K), batch),
        block=RESIDUES_ROWS * RESIDUES_ROW_THREADS,
    )
    return _Split(x, residues, magnitudes, scales)


def _problem(operands: Operands) -> Problem:
    a, b, output = operands
    (batch, m, n), k = output.result.shape, a.shape[2]
    return Problem(batch, m, n, k, a.dtype, "highest", is_transposed(a), is_transposed(b), output.epilogue, a is b)


def _launch_unsplit(program: Program, kernel: DenseKernel[Any], operands: Operands) -> None:
    """Launch a kernel without split-K, whose partials would take scratch memory anew for each panel."""
    problem = _problem(operands)
    kernel.launch(program, problem, _unsplit_config(kernel, problem, program.hardware), operands)


@functools.lru_cache(64)
def _unsplit_config(kernel: DenseKernel[Any], problem: Problem, hardware: Hardware) -> Any:
    """TMA stores at least 32 bytes of a row at a time, which rules out some tiles for a result of bytes."""
    configs = itertools.chain([kernel.choose(problem, hardware)], kernel.candidates(problem, hardware))
    return replace(next(each for each in configs if each.block_n * problem.epilogue.dtype.itemsize % 32 == 0), splits=1)

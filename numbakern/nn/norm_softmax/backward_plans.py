"""Planning the backward pass. Each persistent group takes many rows, and keeps a partial dweight and dbias."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.rowwise import as_matrix
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.tiles.group_shape import GroupShape

if TYPE_CHECKING:
    import numbakern.nn.norm_softmax.backward

MAX_THREADS = 512
"""The threads of a block, and of a multiprocessor when each takes the 128 registers that this leaves it."""
_HELD_BYTES = 64
"""The bytes of x that a thread holds. It holds as many of dy, of dweight and of dbias."""
_REGISTER_BYTES = 384
"""A thread's registers for all those and the loads in flight. Wider types have more vectors, and so more addresses."""

_NORM_BWD = KernelRef("norm_bwd", lambda: numbakern.nn.norm_softmax.backward.build)


def shared_layout(weight_bytes: int = 0) -> SharedLayout:
    """The weight comes last, so the kernel need not know its size."""
    return SharedLayout(reduce=GroupShape(MAX_THREADS).shared_bytes, weight=weight_bytes)


class Operands(NamedTuple):
    x: View
    dy: View
    dx: View
    residual: View | None = None
    dsum: View | None = None
    """The cotangent of `x + residual`, which is added to `dx`."""
    weight: View | None = None
    dweight: View | None = None
    dbias: View | None = None
    floor: float = 0.0
    """`eps` in the units of `x`."""
    gate: View | None = None
    dgate: View | None = None
    gate_first: bool = False
    weight_rows: int = 1
    """With groups, each is a row here, and row r has row `r % weight_rows` of the weight."""


@stable_ids(vec_size="run")
@dataclass(frozen=True)
class Traits:
    formula: str
    dtype: DType
    residual: DType | None
    weight: DType | None
    dsum: bool
    dweight: bool
    dbias: bool
    vec_size: int
    """The elements in one access: 16 bytes of `x`, or 1 where rows are not aligned."""
    gate: DType | None = None
    gate_first: bool = False
    grouped: bool = False
    """Whether the weight has several rows."""

    @property
    def computed(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def vectors(self) -> int:
        """The most vectors that a thread can hold, beside those of the next row, which are in flight."""
        count = _HELD_BYTES // self.computed.itemsize
        added = 0 if self.residual is None else self.residual.itemsize
        loaded = count * ((2 + self.dsum) * self.dtype.itemsize + added)
        needed = loaded + (2 + self.dweight + self.dbias) * _HELD_BYTES
        room = _REGISTER_BYTES - (0 if self.dtype in dtypes.HALVES else _HELD_BYTES)
        if self.vec_size == 1 or self.gate is not None or needed > room:
            return count // 2 // self.vec_size
        return count // self.vec_size * (2 if "softmax" in self.formula and self.dtype in dtypes.HALVES else 1)


@stable_ids("norm_backward", traits="features")
@dataclass(frozen=True)
class Problem:
    traits: Traits
    rows: int
    width: int


@stable_ids(vectors="runs", oversubscription="crowding")
@dataclass(frozen=True)
class Config:
    vectors: int
    """The vectors that each thread holds."""
    oversubscription: int = 1
    """The threads that are launched for each multiprocessor, as a multiple of `MAX_THREADS`."""
    prefetch: bool = True
    """Whether the row after the next is fetched into L2."""


@dataclass(frozen=True)
class KernelTraits:
    op: Traits
    vectors: int
    prefetch: bool
    streamed: bool


class _BackwardKernel(Kernel[Problem, Config]):
    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return next(iter(self.candidates(problem, hardware)))

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        traits, rows, width = problem.traits, problem.rows, problem.width
        streamed = self.name == Streamed.name
        groups = GroupShape.of_at_least(min(ceil_div(width, config.vectors * traits.vec_size), MAX_THREADS))
        most = program.hardware.multiprocessors * (config.oversubscription * MAX_THREADS // groups.threads)
        blocks = ceil_div(rows, groups.per_block)
        blocks = ceil_div(blocks, ceil_div(blocks, most))  # as few as take the same number of iterations
        # Each group's rows must all have the same row of the weight.
        weight_rows = operands.weight_rows if traits.grouped else 1
        blocks = round_up(blocks, weight_rows // math.gcd(weight_rows, groups.per_block))

        outputs = [view for view in (operands.dweight, operands.dbias) if view is not None]
        partials = (
            program.scratch((blocks * groups.per_block, len(outputs), width), traits.computed) if outputs else None
        )
        if streamed and partials is not None:
            copies.fill(program, partials)
        cached = None if streamed else operands.weight
        arguments = Arguments(
            x=operands.x.tensor(1),
            residual=tensor_of(operands.residual, 1),
            dy=operands.dy.tensor(1),
            dsum=tensor_of(operands.dsum, 1),
            dx=operands.dx.tensor(1),
            weight=tensor_of(operands.weight, 0).address,
            partials=tensor_of(partials, 0).address,
            rows=rows,
            width=width,
            groups=groups.params,
            floor=operands.floor,
            gate=tensor_of(operands.gate, 1),
            dgate=tensor_of(operands.dgate, 1),
            weight_rows=weight_rows,
        )
        smem = shared_layout(groups.threads * config.vectors * traits.vec_size * cached.itemsize if cached else 0)
        compiled = KernelTraits(traits, config.vectors, config.prefetch, streamed)
        program.launch(_NORM_BWD, compiled, arguments, grid=blocks, block=groups.threads, shared=smem.nbytes)
        if partials is not None:
            partials = partials.reshape(-1, len(outputs), weight_rows * width)  # only rms_norm has groups, and no bias
            sums = program.scratch(partials.shape[1:], partials.dtype)
            lower_reduction(program, "sum", sums, partials, (0,))
            for index, output in enumerate(outputs):
                copies.copy(program, output, sums[index])


class Registers(_BackwardKernel):
    name = "registers"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        most = MAX_THREADS * problem.traits.vectors * problem.traits.vec_size
        return f"a block holds at most {most} elements of such a row" if problem.width > most else None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        most = Config(problem.traits.vectors)
        yield from (most, replace(most, prefetch=False))
        if most.vectors > 1 and problem.width <= MAX_THREADS * (most.vectors // 2) * problem.traits.vec_size:
            yield from (Config(most.vectors // 2, oversubscription) for oversubscription in (1, 2))


class Streamed(_BackwardKernel):
    """It reads a row twice, a tile at a time, and keeps its partial dweight and dbias in global memory."""

    name = "streamed"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        yield from (Config(problem.traits.vectors, oversubscription, False) for oversubscription in (2, 1))


KERNELS = (Registers(), Streamed())


def lower_backward(program: Program, formula: str, operands: Operands) -> None:
    """Record the gradient of `formula` along the last axis. The gradients are contiguous."""
    rows, width = math.prod(operands.x.shape[:-1]), operands.x.shape[-1]
    vec_size = VECTOR_BYTES // operands.x.itemsize
    vec_size = 1 if width % vec_size else vec_size
    names = ("x", "dy", "dx", "residual", "dsum", "gate", "dgate")
    matrices: dict[str, Any] = {
        name: as_matrix(program, view, vec_size) for name in names if (view := getattr(operands, name))
    }
    residual, weight, gate = (
        view.dtype if view else None for view in (operands.residual, operands.weight, operands.gate)
    )
    flags = (operands.dsum is not None, operands.dweight is not None, operands.dbias is not None)
    optional = gate, operands.gate_first, weight is not None and operands.weight_rows > 1
    traits = Traits(formula, operands.x.dtype, residual, weight, *flags, vec_size, *optional)
    program.dispatch(KERNELS, Problem(traits, rows, width), operands._replace(**matrices))

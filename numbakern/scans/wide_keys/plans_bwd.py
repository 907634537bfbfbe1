"""Choosing and launching the backward kernels of `y = wᵀρ`, `ρ_l = d_l ρ_l + g k_l v`.

The state's gradient follows the same recurrence from the end: `dρ_l = d_l dρ_l + w_l dy`. With the ρ before a token
and the dρ after it, `dw = ρ dy`, `dk = g dρ v` and `dv = g kᵀdρ`. None needs both states, so none needs a checkpoint.

The decay's gradient would. But the decay is the same at every token, so the state's derivative σ = ∂ρ/∂d is carried
forward beside the state, as in forward-mode differentiation, and `dd_l` is the sum of `w_l σ_l · dy`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numbakern.arrays.operators import OPERATOR_KERNEL
from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout, padded_pitch
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, stand_in
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Address, Arguments, Tensor2
from numbakern.dispatch.kernel import Config, Kernel
from numbakern.gemm.dense.lowering import lower_product
from numbakern.inline.plans import record_elementwise
from numbakern.scans.varlen import (
    TokenTensor,
    Varlen,
    count_segments,
    is_packed,
    reversed_varlen,
    segment_length,
    token_tensor,
)
from numbakern.scans.wide_keys import plans
from numbakern.scans.wide_keys.plans import (
    CHUNK,
    MASK_THREADS,
    MASK_VECTOR,
    THREADS,
    TILE,
    UNROLL,
    WARP,
    WARPS,
    Operands,
    PanelsConfig,
    Problem,
    RecurrentConfig,
    heads_as_batch,
)

if TYPE_CHECKING:
    import numbakern.scans.wide_keys.normalizers
    import numbakern.scans.wide_keys.panels
    import numbakern.scans.wide_keys.recurrent_bwd
    import numbakern.scans.wide_keys.triangle_bwd

BWD_TILE = 16
"""The tokens whose gradients a thread finds."""
DP_BLOCK_V = 128
DP_PITCH = padded_pitch(DP_BLOCK_V, 4)
DP_LAYOUT = SharedLayout(dy=BWD_TILE * DP_PITCH, v=BWD_TILE * DP_PITCH)

_NORMALIZERS = KernelRef("wide_bwd_normalizers", lambda: numbakern.scans.wide_keys.normalizers.build_bwd)
_RECURRENT = KernelRef("wide_bwd_recurrent", lambda: numbakern.scans.wide_keys.recurrent_bwd.build)
_RETRY = KernelRef("wide_bwd_retry", lambda: numbakern.scans.wide_keys.recurrent_bwd.build_retry)
_DP = KernelRef("wide_bwd_scores", lambda: numbakern.scans.wide_keys.triangle_bwd.build_dp)
_TRIANGLE = KernelRef("wide_bwd_triangle", lambda: numbakern.scans.wide_keys.triangle_bwd.build)
_MASK = KernelRef("wide_bwd_mask", lambda: numbakern.scans.wide_keys.panels.build_mask_bwd)


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

    q: Any
    v: Any
    decay: Any
    rho: Any
    n: Any


class BackwardOperands(NamedTuple):
    """States and their gradients are contiguous, in the working dtype."""

    forward: Operands
    """Its `y` is dy, and `v` has that dtype. So has `q` for BDH; for `rwkv8` it has that of `w`."""
    drho: View | None
    n: View | None
    dn: View | None
    eps: float
    grads: Gradients

    @property
    def w(self) -> View:
        return self.forward.w or self.forward.q


@stable_ids("wide_keys_backward", decay_grad="derives")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    """It is not `fresh` if the final state has a cotangent."""

    decay_grad: bool
    """Whether the decay's gradient is wanted."""

    @classmethod
    def for_operands(cls, operands: BackwardOperands, dense: bool) -> Self:
        fields = asdict(Problem.of(operands.forward, dense))
        fields["fresh"] &= operands.drho is None
        return cls(**fields, decay_grad=operands.grads.decay is not None)


def _in_reverse(state: View, varlen: Varlen) -> View:
    """A state with its rows in the order that the sequences have when the tokens are reversed."""
    return state[::-1] if is_packed(varlen) else state


def _record_dv(program: Program, problem: BackwardProblem, operands: BackwardOperands, reverse: Varlen) -> None:
    """dv is the forward op from the end, with w and k exchanged and with dy for v."""
    forward, initial = operands.forward, operands.drho and _in_reverse(operands.drho, reverse)
    if initial is not None and not problem.normalised and forward.decay is not None:  # BDH's kernels then carry γ dρ
        scaled, factors = program.scratch(initial.shape, initial.dtype), (initial, forward.decay[:, None, None])
        record_elementwise(program, OPERATOR_KERNEL, "multiply", (scaled,), factors, (scaled.dtype,) * 2)
        initial = scaled
    dv = program.scratch(forward.y.shape, _dv_dtype(problem, operands))
    exchanged = forward._replace(
        y=dv,
        q=operands.w[:, ::-1],
        w=forward.w and forward.q[:, ::-1],
        v=forward.y[:, ::-1],
        initial=initial and copies.contiguous(program, initial),
        varlen=reverse,
    )
    program.dispatch(plans.KERNELS, Problem.of(exchanged, problem.dense), exchanged)
    _copy_or_sum_heads(program, operands.grads.v, dv[:, ::-1])


def _dv_dtype(problem: BackwardProblem, operands: BackwardOperands) -> DType:
    """The dtype of each head's dv. If the heads share v, it is not rounded before it is summed."""
    return problem.dtype if operands.grads.v.shape == operands.forward.y.shape else problem.working


def _copy_or_sum_heads(program: Program, result: View, each_head: View) -> None:
    if result.shape == each_head.shape:
        copies.copy(program, result, each_head)
    else:
        summed = stand_in(program, result, each_head.dtype)
        lower_reduction(program, "sum", summed, each_head, (2,))
        copy_back(program, (result, summed))


def decay_partials(program: Program, problem: BackwardProblem, count: int) -> View | None:
    """Room for partial sums of the decay's gradient: (H, sequences, count, L), and one more for the normalisers."""
    shape = (problem.heads, problem.sequences, count + problem.normalised, problem.head_dim)
    return program.scratch(shape, problem.working) if problem.decay_grad else None


def finish(
    program: Program, problem: BackwardProblem, operands: BackwardOperands, dw: View, dk: View, ddecay: View | None
) -> None:
    """Turn the gradients of the recurrence into those of the op. For BDH, `dk` has had `dw` added to it."""
    grads = operands.grads
    if problem.normalised:
        _record_normalizers(program, problem, operands, dw, dk, ddecay)
    copy_back(program, (grads.q, dk))
    if ddecay is not None and grads.decay.size:
        lower_reduction(program, "sum", grads.decay, ddecay, (1, 2) if problem.normalised else (1, 2, 3))


def _record_normalizers(
    program: Program, problem: BackwardProblem, operands: BackwardOperands, dw: View, dk: View, ddecay: View | None
) -> None:
    """Turn `dk` into dq."""
    forward, working, (batch, length, heads, head_dim) = operands.forward, problem.working, dw.shape
    sums = plans.record_row_sums(program, forward.q, working, operands.eps, operands.w, dw)
    grid, most = problem.batch_heads * ceil_div(head_dim, WARP), plans.BWD_MOST_THREADS // WARP
    spare = program.hardware.multiprocessors * most // max(grid, 1)
    block = WARP * count_segments(spare, batch * length // max(problem.sequences, 1), UNROLL, fewest=1, most=most)
    arguments = Arguments(
        dq=dk,
        dw=dw,
        sums=sums,
        q=token_tensor(forward.q),
        decay=forward.decay,
        initial=operands.n,
        dfinal=operands.dn,
        dinitial=operands.grads.n,
        varlen=forward.varlen,
        ddecay=tensor_of(ddecay and ddecay[:, :, -1], 2),
        heads=heads,
        head_dim=head_dim,
        eps=operands.eps,
    )
    shared = plans.summaries_layout(working, True).nbytes
    program.launch(_NORMALIZERS, working, arguments, grid=grid, block=block, shared=shared)


# The recurrence


class RecurrentBackwardConfig(RecurrentConfig):
    """Here lanes lie along the keys, and warps along the values."""

    @property
    def block_k(self) -> int:
        return self.thread_k * WARP

    @property
    def block_v(self) -> int:
        return self.thread_v * WARPS

    def layout(self, working: DType) -> SharedLayout:
        keys, values = (CHUNK * width * working.itemsize for width in (self.block_k, self.block_v))
        return SharedLayout(k=keys, w=keys, partials=WARPS * keys, v=values, dy=values)


@dataclass(frozen=True)
class RecurrentBackwardTraits:
    config: RecurrentConfig
    k: DType
    v: DType
    normalised: bool
    decay_grad: bool
    reverse: bool = False
    """Whether the kernel carries the state's gradient. The tokens are given to it last first."""
    summarizes: bool = False
    """Whether it only finds what each segment adds."""
    adds: bool = False
    """Whether it adds to what `sums` holds, as BDH's dk does to its dw."""
    rounded: DType | None = None
    """If it is given, the last of the sums goes to `result`, in this dtype."""


class Walk(NamedTuple):
    """One pass of `recurrent_bwd` over the tokens."""

    sums: TokenTensor
    """dw, in the working dtype."""
    k: TokenTensor
    w: TokenTensor
    v: TokenTensor
    dy: TokenTensor
    decay: Address
    varlen: Varlen
    heads: I32
    head_dim: I32
    head_dim_v: I32
    segment_length: I32
    segments: I32 = 1
    result: TokenTensor = TokenTensor()
    ddecay: Tensor2 = tensor_of(None, 2)
    initial: Address = 0
    final: Address = 0
    """In reverse it is written, and otherwise it is the final state's gradient."""
    summaries: Address = 0


def _walk(forward: Operands, reverse: Varlen | None, segments: int = 1, **given: View | None) -> Walk:
    """`given` has the arrays, by their fields. With the sequences' bounds in `reverse`, the tokens are reversed too."""
    fields: dict[str, Any] = {name: tensor_of(view, 0).address for name, view in given.items()}
    for name in given.keys() & {"sums", "result", "k", "w", "v", "dy"}:
        fields[name] = token_tensor(view[:, ::-1] if (view := given[name]) and reverse else view)
    (_, length, heads, head_dim), head_dim_v = (given["k"] or forward.q).shape, (given["v"] or forward.v).shape[3]
    fields |= {"decay": tensor_of(forward.decay, 0).address, "ddecay": tensor_of(given.get("ddecay"), 2)}
    fields |= {"segments": segments, "segment_length": segment_length(length, segments, CHUNK)}
    return Walk(varlen=reverse or forward.varlen, heads=heads, head_dim=head_dim, head_dim_v=head_dim_v, **fields)


_LARGE, _MEDIUM, _SMALL = RecurrentBackwardConfig(4, 16), RecurrentBackwardConfig(2, 16), RecurrentBackwardConfig(1, 8)


class RecurrentBackward(Kernel[BackwardProblem, RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> RecurrentConfig:
        configs = list(self.candidates(problem, hardware))
        blocks = problem.batch_heads * ceil_div(problem.head_dim, configs[0].block_k) * configs[0].segments
        return configs[0] if 2 * blocks >= hardware.multiprocessors and problem.suits(configs[0]) else configs[-1]

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        tiles = (_LARGE, _MEDIUM, _SMALL) if problem.working == dtypes.FLOAT32 else (_SMALL,)
        return (problem.split(tile, ceil_div(problem.head_dim, tile.block_k), hardware) for tile in tiles)

    def launch(
        self, program: Program, problem: BackwardProblem, config: RecurrentConfig, operands: BackwardOperands
    ) -> None:
        forward, grads, working, segments = operands.forward, operands.grads, problem.working, config.segments
        reverse = reversed_varlen(program, forward.varlen)
        _record_dv(program, problem, operands, reverse)
        dk = stand_in(program, grads.q, working)
        dw = program.scratch(dk.shape, working) if problem.normalised else dk
        ddecay = decay_partials(program, problem, segments)
        state = (problem.sequences, problem.heads, problem.head_dim, problem.head_dim_v)
        summaries = program.scratch((segments - 1, 1 + problem.decay_grad, *state), working) if segments > 1 else None
        tile, grid = replace(config, segments=1), problem.batch_heads * ceil_div(problem.head_dim, config.block_k)
        traits = RecurrentBackwardTraits(tile, forward.q.dtype, problem.dtype, problem.normalised, problem.decay_grad)

        def launch(traits: RecurrentBackwardTraits, **given: View | None) -> None:
            walk = _walk(forward, reverse if traits.reverse else None, segments, summaries=summaries, **given)
            shared = config.layout(working).nbytes
            for each in (replace(traits, summarizes=True), traits) if segments > 1 else (traits,):
                program.launch(
                    _RECURRENT, each, Arguments(walk=walk), grid=grid * segments, block=THREADS, shared=shared
                )

        k, w, v, dy = forward.q, operands.w, forward.v, forward.y
        launch(traits, initial=forward.initial, final=operands.drho, ddecay=ddecay, sums=dw, k=k, w=w, v=v, dy=dy)
        start = operands.drho and copies.contiguous(program, _in_reverse(operands.drho, reverse))
        end = grads.rho and (program.scratch(state, working) if is_packed(reverse) else grads.rho)
        backward = replace(traits, decay_grad=False, reverse=True, adds=not problem.normalised)
        launch(backward, initial=start, final=end, sums=dk, k=w, w=k, v=dy, dy=v)
        if end is not grads.rho:
            copies.copy(program, grads.rho, _in_reverse(end, reverse))
        finish(program, problem, operands, dw, dk, ddecay)


# The quadratic forms


def _record_retry(
    program: Program, problem: BackwardProblem, operands: BackwardOperands, flags: View, *results: Any
) -> None:
    """Find the gradients of the flagged heads again, by recurrence.

    `results` are dw and dk, which for BDH are both dq; dv, or None if the forward op found it; and the partial sums of
    the decay's gradient, which are at least L for each head and sequence.
    """
    (dw, dk, dv, ddecay), forward = results, operands.forward
    k, w, v, dy, varlen = forward.q, operands.w, forward.v, forward.y, forward.varlen
    first = RecurrentBackwardTraits(_SMALL, k.dtype, dy.dtype, problem.normalised, problem.decay_grad)
    second = replace(first, decay_grad=False, reverse=True, adds=not problem.normalised, rounded=dk.dtype)
    third = dv and replace(second, adds=False, rounded=dv.dtype)
    sums = stand_in(program, dk, problem.working)
    for_dk = _walk(forward, varlen, sums=sums, result=dk, k=w, w=k, v=dy, dy=v)
    arguments = Arguments(
        flags=flags,
        for_dw=_walk(forward, None, sums=dw if problem.normalised else sums, ddecay=ddecay, k=k, w=w, v=v, dy=dy),
        for_dk=for_dk,
        # dv = γ qᵀdρ is dk of the transposed state, whose keys are dy and whose values are q.
        for_dv=_walk(forward, varlen, sums=stand_in(program, dv, problem.working), result=dv, k=dy, w=dy, v=k, dy=k)
        if dv
        else for_dk,
        partials=ddecay.shape[2] if ddecay else 0,
    )
    tiles = ceil_div(problem.head_dim, _SMALL.block_k) + (ceil_div(problem.head_dim_v, _SMALL.block_k) if dv else 0)
    grid, shared = tiles * problem.batch_heads, _SMALL.layout(problem.working).nbytes
    program.launch(_RETRY, (first, second, third), arguments, grid=grid, block=THREADS, shared=shared)


class _LikeForward(Kernel[BackwardProblem, Config]):
    """A backward kernel that takes the problems that a forward kernel takes."""

    counterpart: plans.Triangle | plans.Panels

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        reason = self.counterpart.declines(problem, hardware)
        return reason if problem.fresh or reason is None else f"{reason}, nor a cotangent for the final state"

    def defers(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return self.counterpart.defers(problem, hardware)


@stable_ids(thread_k="keys")
@dataclass(frozen=True)
class TriangleBackwardConfig:
    thread_k: int
    """The keys of each thread."""
    threads: int

    @property
    def block_k(self) -> int:
        return self.thread_k * self.threads


@dataclass(frozen=True)
class TriangleBackwardTraits:
    config: TriangleBackwardConfig
    dtype: DType
    """The dtype of w, k and their gradients."""
    normalised: bool
    decay_grad: bool


def _triangle_grid(problem: BackwardProblem, config: TriangleBackwardConfig) -> int:
    return problem.batch_heads * ceil_div(problem.length, BWD_TILE) * ceil_div(problem.head_dim, config.block_k)


class TriangleBackward(_LikeForward[TriangleBackwardConfig]):
    name, counterpart = "triangle", plans.Triangle()

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> TriangleBackwardConfig:
        large, small, *_ = self.candidates(problem, hardware)
        fills = _triangle_grid(problem, large) >= 2 * hardware.multiprocessors and problem.head_dim >= large.block_k
        return large if fills else small

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[TriangleBackwardConfig]:
        yield from (TriangleBackwardConfig(2, 128), TriangleBackwardConfig(1, 64), TriangleBackwardConfig(1, 128))

    def launch(
        self, program: Program, problem: BackwardProblem, config: TriangleBackwardConfig, operands: BackwardOperands
    ) -> None:
        forward, grads, tiles = operands.forward, operands.grads, ceil_div(problem.length, BWD_TILE)
        _record_dv(program, problem, operands, forward.varlen)
        dp = program.scratch((problem.batch_heads, tiles, tiles * BWD_TILE, BWD_TILE), dtypes.FLOAT32)
        sizes, dy, v = {"length": problem.length, "heads": problem.heads}, *map(token_tensor, (forward.y, forward.v))
        flags = program.scratch((problem.batch_heads,), dtypes.FLOAT32)
        arguments = Arguments(dp=dp, flags=flags, dy=dy, v=v, **sizes, head_dim_v=problem.head_dim_v)
        grid = problem.batch_heads * tiles * tiles
        program.launch(_DP, problem.dtype, arguments, grid=grid, block=BWD_TILE**2, shared=DP_LAYOUT.nbytes)

        dk = stand_in(program, grads.q, forward.q.dtype)
        dw = program.scratch(dk.shape, dk.dtype) if problem.normalised else dk
        ddecay = decay_partials(program, problem, tiles)
        tokens = {"dw": dw, "dk": dk, "w": operands.w, "k": forward.q}
        others = {"dp": dp, "flags": flags, "decay": forward.decay, "ddecay": tensor_of(ddecay, 2)}
        arguments = Arguments(
            **{name: token_tensor(view) for name, view in tokens.items()}, **others, **sizes, head_dim=problem.head_dim
        )
        traits = TriangleBackwardTraits(config, dk.dtype, problem.normalised, problem.decay_grad)
        grid, strip_bytes = _triangle_grid(problem, config), dp.strides[1]
        program.launch(_TRIANGLE, traits, arguments, grid=grid, block=config.threads, shared=strip_bytes)
        partials = ddecay and ddecay[:, :, :tiles].reshape(problem.heads, problem.sequences, tiles * problem.head_dim)
        _record_retry(program, problem, operands, flags, dw, dk, None, partials)
        finish(program, problem, operands, dw, dk, ddecay)


class PanelsBackward(_LikeForward[PanelsConfig]):
    """Five GEMMs and a mask for each panel of rows. `panels.py` has the equations."""

    name, counterpart = "panels", plans.Panels()

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> PanelsConfig:
        return PanelsConfig(max(plans.Panels().choose(problem, hardware).block_m // 2 & -TILE, TILE))

    def launch(
        self, program: Program, problem: BackwardProblem, config: PanelsConfig, operands: BackwardOperands
    ) -> None:
        forward, grads, working, length = operands.forward, operands.grads, problem.working, problem.length
        # Products may be far beyond float16's range. tf32 has its digits, and the range of float32.
        rounded, precision = (working, "tf32") if problem.dtype == dtypes.FLOAT16 else (problem.dtype, "highest")
        q, v, dy = (heads_as_batch(program, view, problem.dtype) for view in (forward.q, forward.v, forward.y))
        q_rounded, dy_rounded = (copies.repack(program, x, rounded) if rounded != x.dtype else x for x in (q, dy))
        dq = _by_head(program, grads.q, q.shape, problem.dtype)
        dv = _by_head(program, grads.v, v.shape, _dv_dtype(problem, operands))
        block_m, pitch = min(config.block_m, length), round_up(length, MASK_VECTOR)
        blocks = ceil_div(block_m * pitch // MASK_VECTOR, MASK_THREADS)
        warps = blocks * MASK_THREADS // WARP  # each has a partial sum of dγ, in each panel
        partials = max(ceil_div(length, block_m) * warps, problem.head_dim) * problem.decay_grad
        zeroed = program.scratch((problem.batch_heads * (1 + partials),), working)
        copies.fill(program, zeroed)
        flags, rest = zeroed[: problem.batch_heads], zeroed[problem.batch_heads :]
        dgamma = rest.reshape(problem.heads, problem.sequences, partials) if partials else None
        lasting = program.scratch_bytes
        dp, dp_t, s = (program.scratch((problem.batch_heads, block_m, pitch), working) for _ in range(3))
        ds, p_t = (stand_in(program, view, rounded) for view in (dp, s))
        for first, end in plans.panels(program, length, block_m):
            panel, rows = slice(first, end), end - first
            lower_product(program, dp[:, :rows, :end], dy[:, panel], v[:, :end].mT)
            lower_product(program, dp_t[:, :rows, first:length], v[:, panel], dy[:, first:].mT)
            lower_product(program, s[:, :rows, first:length], q[:, panel], q[:, first:].mT)
            arrays = {"ds": ds, "p_t": p_t, "flags": flags, "dp": dp, "dp_t": dp_t, "s": s, "gamma": forward.decay}
            sizes = {"heads": problem.heads, "length": length, "first": first, "block_m": block_m, "pitch": pitch}
            own = tensor_of(dgamma and dgamma[:, :, first // block_m * warps :], 2)
            arguments = Arguments(**arrays, dgamma=own, **sizes, blocks=blocks)
            program.launch(_MASK, (working, rounded), arguments, grid=problem.batch_heads * blocks, block=MASK_THREADS)
            lower_product(program, dq[:, panel], ds[:, :rows, :length], q_rounded, precision=precision)
            lower_product(
                program, dv[:, panel], p_t[:, :rows, first:length], dy_rounded[:, first:], precision=precision
            )
        dq, dv = (x.reshape(problem.sequences, problem.heads, *x.shape[1:]).moveaxis(1, 2) for x in (dq, dv))
        with program.reusing_scratch(lasting):  # the retry has the panels' memory
            _record_retry(program, problem, operands, flags, dq, dq, dv, dgamma)
        for result, each_head in ((grads.q, dq), (grads.v, dv)):
            if each_head.slot != result.slot:
                _copy_or_sum_heads(program, result, each_head)
        if dgamma is not None:
            lower_reduction(program, "sum", grads.decay, dgamma, (1, 2))


def _by_head(program: Program, result: View, shape: tuple[int, ...], dtype: DType) -> View:
    """A result as (B H, T, channels), or scratch if its strides do not allow that or its heads are to be summed."""
    direct = result.moveaxis(2, 1).try_reshape(*shape) if result.shape[0] * result.shape[2] == shape[0] else None
    return direct or program.scratch(shape, dtype)


KERNELS = (TriangleBackward(), PanelsBackward(), RecurrentBackward())
"""They are in order of preference, and have the names of the forward kernels."""

"""Planning the backward pass.

The gradient dh of the state h follows a recurrence of the same kind, from the last token to the first. Both are linear
in each row of values, and once u (v_new, or RWKV-7's `h a`) is known they are also linear in each column of keys. So
the core has two kinds of pass, each in both directions, and none has to add up across warps:

- A pass by values holds rows of the state. Forward it finds u, and backward du and dv.
- A pass by keys holds columns. Forward it finds dq and da, and backward dk and db.

The gradient dg of a log decay is `Σ dh ⊙ h` at its token. That is computed outright at the end of each interval of
tokens, from checkpoints. From there back it changes by `q ⊙ dq - k ⊙ dk` at each token, and likewise for a and b.

Around the core run the kernels of the output's gate, of Mamba-3's rotation and end states, and of the scalar gates.

Chunks, half types and dg's running sum can all give an infinity or a NaN where the definition gives none. The kernels
flag each head in which they leave one, and `retry_bwd` then finds that head's gradients again, by the definition.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, in_vectors, stand_in, writable
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.linear_attention.layouts import (
    AUX_THREADS,
    CHUNK,
    GATE_RUN,
    GROUP_PAIRS,
    HEAD_LANES,
    LANE_PAIRS,
    MATRIX_BYTES,
    MOST_THREADS,
    REDUCTION_BYTES,
    RUN,
    WARP_KEYS,
    WARP_ROWS,
    AuxConfig,
    ChunkLayout,
    KeysLayout,
    OutputGateConfig,
    RecurrentBackwardLayout,
    checkpoint_planes,
)
from numbakern.scans.linear_attention.plans import (
    KERNELS,
    MOST_KEYS,
    Chunked,
    aligned_operand,
    make_flags,
    recurrent_threads,
    split_row,
)
from numbakern.scans.linear_attention.problem import (
    SUMS,
    BackwardOperands,
    BackwardParams,
    BackwardProblem,
    EndStates,
    Flags,
    Inputs,
    Operands,
    Problem,
    Rotated,
    RotationParams,
    Scratch,
    Shape,
    Stack,
    State,
    Traits,
    as_state,
    as_states,
    as_tokens,
    sizes_of,
    tensors,
)
from numbakern.scans.varlen import Varlen, is_packed, make_varlen, record_padding, segment_length

if TYPE_CHECKING:
    import numbakern.scans.linear_attention.chunk_bwd_keys
    import numbakern.scans.linear_attention.chunk_bwd_values
    import numbakern.scans.linear_attention.gates_bwd
    import numbakern.scans.linear_attention.mamba3_bwd
    import numbakern.scans.linear_attention.recurrent_bwd
    import numbakern.scans.linear_attention.retry_bwd

_CHUNKED_VALUES = KernelRef("chunked_bwd_values", lambda: numbakern.scans.linear_attention.chunk_bwd_values.build)
_CHUNKED_KEYS = KernelRef("chunked_bwd_keys", lambda: numbakern.scans.linear_attention.chunk_bwd_keys.build)
_RECURRENT_U = KernelRef("recurrent_bwd_values_replay", lambda: numbakern.scans.linear_attention.recurrent_bwd.build_u)
_RECURRENT_DV = KernelRef("recurrent_bwd_values", lambda: numbakern.scans.linear_attention.recurrent_bwd.build_dv)
_RECURRENT_DQ = KernelRef("recurrent_bwd_keys_replay", lambda: numbakern.scans.linear_attention.recurrent_bwd.build_dq)
_RECURRENT_DK = KernelRef("recurrent_bwd_keys", lambda: numbakern.scans.linear_attention.recurrent_bwd.build_dk)
_RETRY = KernelRef("recurrence_bwd_retry", lambda: numbakern.scans.linear_attention.retry_bwd.build)
_ANGLE_SUMS = KernelRef("mamba3_bwd_angle_sums", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_angle_sums)
_PHASES = KernelRef("mamba3_bwd_phases", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_phases)
_ROTATE = KernelRef("mamba3_bwd_rotate", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_rotate)
_CARRY = KernelRef("mamba3_bwd_carry", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_carry)
_UNROTATE = KernelRef("mamba3_bwd_unrotate", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_unrotate)
_END_STATES = KernelRef("mamba3_bwd_state", lambda: numbakern.scans.linear_attention.mamba3_bwd.build_end_states)
_OUTPUT_GATE = KernelRef("output_gate_bwd", lambda: numbakern.scans.linear_attention.gates_bwd.build_output_gate)
_SCALAR_GATES = KernelRef("scalar_gates_bwd", lambda: numbakern.scans.linear_attention.gates_bwd.build_scalar_gates)

Config = TypeVar("Config")

_SCALARS = ("dt", "dt_bias", "beta", "D")
_MOST_VALUES, _MOST_KEPT = 256, 128
"""The most values for which a warp's columns of one matrix fit in its registers, and of two."""
_RETRY_BYTES = 16 << 20
"""The scratch that the retry's blocks may take together, where the core has left them less."""


class Core(NamedTuple):
    """The core's operands. The gate is undone and, unless it has `ddt`, q and k are rotated and the carry added."""

    do: View
    inputs: Inputs
    h0: View | None
    dht: View | None
    dh0: View | None
    gradients: Inputs
    """The core writes those of the vectors."""
    failed: Flags
    sums: View
    """This and the rest are as in `problem.Scratch`."""
    dphase: View | None = None
    ddt: View | None = None
    """A core that is given it does the whole rotation itself."""

    def scratch(self, **views: View | None) -> Scratch:
        known = {name: getattr(self, name, None) for name in Scratch._fields if name != "failed"}
        return Scratch(**tensors(**known | views), failed=self.failed)


class Context(NamedTuple):
    """What every launch of one backward pass needs."""

    program: Program
    problem: BackwardProblem
    varlen: Varlen
    interval: int
    scale: float
    widened: tuple[str, ...]
    """The vectors whose gradients are written in the accumulator's dtype, and not in their own."""

    def count_checkpoints(self, interval: int) -> int:
        """The room for checkpoints that are `interval` tokens apart. `access.first_checkpoint` says where each lies."""
        if is_packed(self.varlen):
            return self.varlen.length // interval + self.varlen.sequences
        return self.varlen.sequences * ceil_div(self.varlen.length, interval)

    def traits_of(self, inputs: Inputs, *names: str) -> Traits:
        """With `names`, the traits of just those inputs, so that calls which differ in the others share a binary."""
        types = tuple((name, dtype) for name, dtype in inputs.types if not names or name in names)
        wide = tuple((f"d{name}", self.problem.traits.accumulator) for name, _ in types if name in self.widened)
        return replace(self.problem.traits, types=types + wide)

    def params(self, core: Core, work: Scratch, tiles: int) -> BackwardParams:
        tokens, grads = as_tokens(core.inputs, core.do), as_tokens(core.gradients)
        sizes = sizes_of(self.problem, core.inputs, tiles=tiles)
        return BackwardParams(tokens=tokens, grads=grads, work=work, varlen=self.varlen, sizes=sizes)


# Around the core


class BackwardKernel(Kernel[BackwardProblem, Config]):
    """A backward kernel of the recurrence. Its config has a field `interval`, the tokens between two checkpoints."""

    @abstractmethod
    def operand_dtype(self, traits: Traits) -> DType:
        """The dtype in which a gated do and a rotated q and k are handed to the core."""

    @abstractmethod
    def count_partials(self, problem: BackwardProblem, config: Config) -> int:
        """The partial sums in which the core leaves each of a token's scalar gradients."""

    def fuses_rotation(self, problem: BackwardProblem, operands: BackwardOperands) -> bool:
        """Whether `launch_core` takes Mamba-3's q and k as they are, and finds the gradients of the angles."""
        return False

    @abstractmethod
    def launch_core(self, context: Context, config: Config, core: Core) -> None: ...

    def launch(self, program: Program, problem: BackwardProblem, config: Any, operands: BackwardOperands) -> None:
        (batch, length, heads, _), traits = operands.do.shape, problem.traits
        varlen = make_varlen(program, batch, length, operands.cu_seqlens)
        differing = dict(set(operands.gradients.types) - set(traits.types))
        widened = tuple(name for name in ("q", "k", "angles") if name in differing)
        context = Context(program, problem, varlen, config.interval, operands.scale, widened)
        sums = program.scratch((batch, length, heads, SUMS * self.count_partials(problem, config)), traits.accumulator)
        ddt = (batch, length, heads, ceil_div(problem.pairs, GROUP_PAIRS))
        failed, flags = make_flags(program, problem, 1)
        copies.fill(program, flags)
        states = operands.initial.matrix, operands.dfinal.matrix, operands.dinitial.matrix
        core = Core(operands.do, operands.inputs._replace(z=None), *states, operands.gradients, failed, sums)
        core = core._replace(ddt=program.scratch(ddt, traits.accumulator) if traits.rotates else None)
        if traits.rotates and core.h0 is not None:
            core = core._replace(h0=program.scratch(core.h0.shape, traits.accumulator))
            _for_each_head(context, _CARRY, operands, core.h0)

        spent = program.scratch_bytes
        if traits.gated:
            core = core._replace(do=_undo_output_gate(context, operands, self.operand_dtype(traits)))
        if traits.rotates and not self.fuses_rotation(problem, operands):
            self._launch_rotated(context, config, operands, core)
        else:
            self.launch_core(context, config, core)
        _retry(context, operands, core, spent)
        _finish_scalar_gates(context, operands, sums, core.ddt)
        if traits.rotates and (core.h0 is not None or operands.dfinal.last_v is not None):
            _for_each_head(context, _END_STATES, operands, None)
        record_padding(program, varlen, *operands.gradients)

    def _launch_rotated(self, context: Context, config: Config, operands: BackwardOperands, core: Core) -> None:
        program, problem, inputs, gradients = context.program, context.problem, operands.inputs, operands.gradients
        accumulator, checkpoints = problem.traits.accumulator, context.count_checkpoints(context.interval)
        key_tiles, pair_tiles = max(ceil_div(problem.dim_k, 2 * GROUP_PAIRS), 1), ceil_div(problem.pairs, GROUP_PAIRS)
        phases, dphase = (program.scratch((checkpoints, problem.heads, 1, problem.pairs), accumulator) for _ in "pd")
        shape, dtype = (*operands.do.shape[:3], problem.dim_k), self.operand_dtype(problem.traits)
        q, k = (program.scratch(shape, dtype, aligned_rows=True) for _ in "qk")
        rotated = Rotated(**tensors(q=q, k=k, phases=phases, dphase=dphase, ddt=core.ddt), failed=core.failed)
        common = _with_ends(context, operands)
        angles = all(view.vectorizable(LANE_PAIRS) for view in (inputs.angles, gradients.angles) if view)
        keys = all(view.vectorizable(2 * LANE_PAIRS) for view in (inputs.q, inputs.k, gradients.q, gradients.k))
        traits = replace(context.traits_of(inputs, "q", "k", "dt", "angles"), dtype=dtype)

        def by_pairs(kernel: KernelRef[AuxConfig], outer: int, tiles: int) -> None:
            sizes = sizes_of(problem, inputs, tiles=tiles)
            grid = outer * ceil_div(problem.heads, 32 // HEAD_LANES) * tiles
            params = RotationParams(**common, rotated=rotated, sizes=sizes, interval=context.interval)
            program.launch(kernel, AuxConfig(traits, angles and keys), Arguments(params=params), grid=grid, block=32)

        by_pairs(_ANGLE_SUMS, checkpoints, pair_tiles)
        by_pairs(_PHASES, problem.sequences, pair_tiles)
        by_pairs(_ROTATE, checkpoints, key_tiles)
        self.launch_core(context, config, core._replace(inputs=core.inputs._replace(q=q, k=k), dphase=dphase, ddt=None))
        by_pairs(_UNROTATE, checkpoints, key_tiles if operands.dfinal.last_k else pair_tiles)


def _end_states(operands: BackwardOperands) -> EndStates:
    return EndStates(**{name: as_state(getattr(operands, name)) for name in EndStates._fields})


def _with_ends(context: Context, operands: BackwardOperands) -> dict[str, Any]:
    """The arguments that all of `mamba3_bwd`'s kernels have."""
    tokens, grads = as_tokens(operands.inputs), as_tokens(operands.gradients)
    return {"tokens": tokens, "grads": grads, "ends": _end_states(operands), "varlen": context.varlen}


def _for_each_head(context: Context, kernel: KernelRef[AuxConfig], operands: BackwardOperands, h0: View | None) -> None:
    problem, config = context.problem, AuxConfig(context.traits_of(operands.inputs, "v", "dt", "beta", "angles"))
    sizes = sizes_of(problem, operands.inputs, tiles=1)
    arguments = Arguments(**_with_ends(context, operands), h0=tensor_of(h0, 4), sizes=sizes)
    grid, shared = problem.sequences * problem.heads, AUX_THREADS // 32 * problem.traits.accumulator.itemsize
    context.program.launch(kernel, config, arguments, grid=grid, block=AUX_THREADS, shared=shared)


def _retry(context: Context, operands: BackwardOperands, core: Core, start: int) -> None:
    """The scratch from byte `start` on is spent, so the retry's lies over it."""
    program, problem, dtype = context.program, context.problem, context.problem.traits.accumulator
    lanes, runs, lines = split_row(problem.dim_k)
    if runs == 2 and lanes < 32:  # h, dh and the gradients must fit in the registers together
        lanes, runs = 2 * lanes, 1
    lines = max(lines * 4 // (runs * dtype.itemsize), 1)
    layout = RecurrentBackwardLayout(
        context.traits_of(operands.inputs), operands.do.dtype, lanes, runs, lines, vectors=False
    )
    threads = recurrent_threads(problem.dim_v, lanes, lines, MOST_THREADS)
    tiles, slots = max(ceil_div(problem.dim_v, threads // lanes * lines), 1), 2 + context.varlen.length.bit_length()
    shapes = (slots, tiles * layout.carried, MOST_THREADS), (1, layout.summed, MOST_THREADS)

    block_bytes = sum(map(math.prod, shapes)) * dtype.itemsize
    room = max(max(program.scratch_bytes - start, _RETRY_BYTES) // block_bytes, 1)
    blocks = min(problem.sequences * problem.heads, program.hardware.multiprocessors, room)
    with program.reusing_scratch(start):
        states, partials = (program.scratch((blocks, *shape), dtype) for shape in shapes)
    params = context.params(core._replace(do=operands.do, inputs=operands.inputs), core.scratch(), tiles)
    stack = Stack(states.tensor(), partials.tensor(), core.sums.shape[3] // SUMS, ceil_div(problem.pairs, GROUP_PAIRS))
    arguments = Arguments(params=params, ends=_end_states(operands), stack=stack, scale=context.scale)
    program.launch(_RETRY, layout, arguments, grid=blocks, block=threads, shared=REDUCTION_BYTES if lanes > 32 else 0)


def _undo_output_gate(context: Context, operands: BackwardOperands, dtype: DType) -> View:
    """Write dz, for which the forward pass is run again, and return the gradient of the output before its gate."""
    program, do, z = context.program, operands.do, operands.inputs.z
    o = program.scratch(do.shape, do.dtype)
    ungated = stand_in(program, o, dtype)
    if do.size and z is not None:
        inputs = operands.inputs._replace(z=None)
        problem = Problem.of(replace(context.problem.traits, types=inputs.types), inputs, operands.cu_seqlens)
        program.dispatch(
            KERNELS, problem, Operands(o, inputs, operands.initial, State(), operands.cu_seqlens, operands.scale)
        )
        views = {"do": do, "z": z, "o": o, "ungated": ungated, "dz": operands.gradients.z}
        vectors = all(view.vectorizable(GATE_RUN) for view in views.values() if view is not None)
        config = OutputGateConfig(do.dtype, z.dtype, dtype, vectors)
        arguments = Arguments(**tensors(**views), shape=Shape(*do.shape))
        grid = ceil_div(do.size // do.shape[3] * ceil_div(do.shape[3], GATE_RUN), AUX_THREADS)
        program.launch(_OUTPUT_GATE, config, arguments, grid=grid, block=AUX_THREADS)
    return ungated


def _finish_scalar_gates(context: Context, operands: BackwardOperands, sums: View, ddt: View | None) -> None:
    """From the core's sums, find the gradients of the scalars that make up each token's decay and weights."""
    problem, (batch, length, heads, columns) = context.problem, sums.shape
    traits = context.traits_of(
        operands.inputs, "angles", *_SCALARS, *["log_decay"] * (not problem.traits.per_key_decay)
    )
    if traits.types:
        arguments = Arguments(
            tokens=as_tokens(operands.inputs),
            grads=as_tokens(operands.gradients),
            **tensors(sums=sums, ddt_partials=ddt),
            shape=Shape(batch=batch, length=length, heads=heads, columns=columns // SUMS),
            groups=ddt.shape[3] if ddt else 0,
        )
        grid = ceil_div(problem.tokens * problem.heads, AUX_THREADS)
        context.program.launch(_SCALAR_GATES, AuxConfig(traits), arguments, grid=grid, block=AUX_THREADS)


# The chunked core


@stable_ids(interval="span", blocks_per_sm="blocks")
@dataclass(frozen=True)
class ChunkedBackwardConfig:
    """The shape of the pass by keys."""

    interval: int
    warps: int
    stages: int
    blocks_per_sm: int = 1


def _is_lean(problem: BackwardProblem) -> bool:
    """Whether the sweeps by keys are independent, and need no more than 128 registers."""
    traits = problem.traits
    return problem.dim_v <= 64 and not (traits.per_key_decay or traits.dplr or traits.dtype == dtypes.FLOAT16)


def _keys_layout(problem: BackwardProblem, traits: Traits, config: ChunkedBackwardConfig) -> KeysLayout:
    values = max(next_power_of_two(problem.dim_v), 32)
    chunks, pairs = config.interval // CHUNK, min(round_up(problem.pairs, GROUP_PAIRS), WARP_KEYS // 2 * config.warps)
    shape = config.warps, chunks, config.stages, values <= _MOST_KEPT, config.blocks_per_sm
    return KeysLayout(traits, values, *shape, roles=2 if config.stages > 1 and _is_lean(problem) else 1, pairs=pairs)


def _values_layout(problem: BackwardProblem, traits: Traits, hardware: Hardware) -> ChunkLayout | None:
    """It is the forward kernel's, whose producers it uses. RWKV-7's du goes out through the tile of z."""
    types = traits.types + (("z", traits.dtype),) * traits.rwkv
    traits, keys = replace(traits, types=types), max(next_power_of_two(problem.dim_k), 32)
    warps = min(max(next_power_of_two(problem.dim_v) // WARP_ROWS, 2), 8 if keys < MOST_KEYS else 4)
    if warps > 4 and 2 * problem.sequences * problem.heads <= hardware.multiprocessors:
        warps = 4
    pairs = round_up(problem.pairs, GROUP_PAIRS)
    layouts = (ChunkLayout(traits, keys, pairs, warps, *pipeline) for pipeline in Chunked().pipelines(traits))
    return next((layout for layout in layouts if layout.shared.nbytes <= hardware.shared_per_block), None)


def _as_operands(traits: Traits) -> Traits:
    """The traits as the core gets them."""
    halves = ("q", "k", "v", "a", "b")
    types = tuple((name, traits.dtype if name in halves else dtype) for name, dtype in traits.types if name != "z")
    return replace(traits, types=types)


class ChunkedBackward(BackwardKernel[ChunkedBackwardConfig]):
    name = "chunked"

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        if reason := Chunked().declines(problem, hardware):
            return reason
        if problem.dim_v > _MOST_VALUES:
            return f"its backward pass takes up to {_MOST_VALUES} values"
        if not (
            any(self._shapes(problem, hardware)) and _values_layout(problem, _as_operands(problem.traits), hardware)
        ):
            return "a chunk does not fit in shared memory"
        return None

    def defers(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return Chunked().defers(problem, hardware)

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> ChunkedBackwardConfig:
        return next(self._shapes(problem, hardware))

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[ChunkedBackwardConfig]:
        kinds: dict[tuple[int, int, int], ChunkedBackwardConfig] = {}
        for config in self._shapes(problem, hardware):
            kinds.setdefault((config.warps, config.stages, config.blocks_per_sm), config)
        yield from list(kinds.values())[:3]

    def _shapes(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[ChunkedBackwardConfig]:
        """Best first: enough warps, then loads that overlap the work, then long intervals, for fewer checkpoints."""
        traits, keeps_state = _as_operands(problem.traits), problem.dim_v <= _MOST_KEPT
        lean = _is_lean(problem)
        # Rotating takes more registers than one role in two blocks has, and room that a shorter interval best gives.
        tiers = ((96, 64, 48), (32,), (16,)) if lean and traits.rotates else ((96, 64), (48,), (32,), (16,))
        wide = [(8, 2, 1), *[(8, 1, 2)] * (lean and not traits.rotates)] if problem.dim_k > 4 * WARP_KEYS else []
        shapes = (*wide, (4, 2, 2), (4, 1, 2), *[(8, 1, 1)] * bool(wide), (4, 2, 1), (4, 1, 1))
        for intervals in tiers:
            for warps, stages, blocks in shapes:
                for interval in intervals:
                    config = ChunkedBackwardConfig(interval, warps, stages, blocks)
                    usable = interval <= CHUNK * warps and (keeps_state or stages == 1)
                    if usable and _keys_layout(problem, traits, config).shared.nbytes <= hardware.shared_for(blocks):
                        yield config

    def operand_dtype(self, traits: Traits) -> DType:
        return traits.dtype

    def count_partials(self, problem: BackwardProblem, config: ChunkedBackwardConfig) -> int:
        return ceil_div(problem.dim_k, WARP_KEYS * config.warps) * problem.traits.has_scalars

    def fuses_rotation(self, problem: BackwardProblem, operands: BackwardOperands) -> bool:
        """With a state at either end, the phases and their gradients depend on the whole sequence."""
        angles = operands.inputs.angles, operands.gradients.angles
        vectors = all(view and view.vectorizable(max(LANE_PAIRS, VECTOR_BYTES // view.itemsize)) for view in angles)
        return vectors and problem.pairs > 0 and not any((*operands.initial, *operands.dfinal))

    def launch_core(self, context: Context, config: ChunkedBackwardConfig, core: Core) -> None:
        program, problem, dtype = context.program, context.problem, context.problem.traits.dtype
        names = ("q", "k", "v", *("a", "b") * problem.traits.rwkv)
        given = {name: aligned_operand(program, getattr(core.inputs, name), dtype) for name in names}
        if problem.traits.per_key_decay and core.inputs.log_decay:
            given["log_decay"] = aligned_operand(program, core.inputs.log_decay, core.inputs.log_decay.dtype)

        targets = {name: getattr(core.gradients, name) for name in names}
        staged = {
            name: writable(program, view, view.dtype if problem.traits.float16 else dtype)
            for name, view in targets.items()
        }
        core = core._replace(inputs=core.inputs._replace(**given), gradients=core.gradients._replace(**staged))
        layout = _keys_layout(problem, context.traits_of(core.inputs), config)
        layout = layout if core.ddt else replace(layout, pairs=0)
        dg = core.gradients.log_decay
        staged_decay = problem.traits.per_key_decay and dg is not None and in_vectors(dg, dtype)
        _launch_chunked(context, core, replace(layout, staged_decay=staged_decay))
        copy_back(program, *((view, staged[name]) for name, view in targets.items()))


def _segment(context: Context, layout: KeysLayout, tiles: int) -> int:
    """The tokens that a block of the pass by keys takes. Each such segment starts from a checkpoint of the state."""
    problem = context.problem
    room = context.program.hardware.multiprocessors * layout.blocks_per_sm
    count = max(room // max(problem.sequences * problem.heads * tiles, 1), 1)
    # A packed sequence may be far longer than the mean, and the others should not have to wait for it.
    return segment_length(problem.mean_length, count, context.interval) if layout.keeps_state else context.interval


def _launch_chunked(context: Context, core: Core, layout: KeysLayout) -> None:
    program, problem, traits = context.program, context.problem, layout.traits
    key_tiles = ceil_div(problem.dim_k, layout.block_k)
    segment = _segment(context, layout, key_tiles)

    def checkpoints(interval: int) -> View:
        row = ceil_div(problem.dim_v, WARP_ROWS) * checkpoint_planes(traits.dtype) * MATRIX_BYTES // 2
        shape = (context.count_checkpoints(interval), problem.heads, ceil_div(problem.dim_k, WARP_KEYS), row)
        return program.scratch(shape, dtypes.BFLOAT16)

    u = program.scratch(core.do.shape, traits.dtype, aligned_rows=True) if traits.dplr else None
    du = program.scratch(core.do.shape, traits.dtype, aligned_rows=True) if traits.rwkv else core.gradients.v
    chunks = (context.count_checkpoints(CHUNK), problem.heads, 1, problem.pairs)
    phases = program.scratch(chunks, dtypes.FLOAT32) if layout.pairs else None
    work = core.scratch(u=u, du=du, h=checkpoints(segment), dh=checkpoints(context.interval), phases=phases)
    core = core._replace(do=aligned_operand(program, core.do, traits.dtype))

    backward = _values_layout(problem, traits, program.hardware)
    assert backward is not None
    backward = backward if layout.pairs else replace(backward, pairs=0)
    forward = replace(backward, traits=replace(context.traits_of(core.inputs._replace(D=None)), summary=True))
    # The backward pass comes first, as it finds the phases.
    for each, first, last, interval in (
        (backward, core.dht, core.dh0, context.interval),
        (forward, core.h0, None, segment),
    ):
        tiles, states = ceil_div(problem.dim_v, each.block_v), as_states(State(first), State(), State(last))
        params, grid = context.params(core, work, tiles), problem.sequences * problem.heads * tiles
        arguments = Arguments(params=params, states=states, interval=interval, scale=context.scale)
        program.launch(_CHUNKED_VALUES, each, arguments, grid=grid, block=each.threads, shared=each.shared.nbytes)

    arguments = Arguments(params=context.params(core, work, key_tiles), segment=segment, scale=context.scale)
    grid = context.count_checkpoints(segment) * problem.heads * key_tiles
    program.launch(_CHUNKED_KEYS, layout, arguments, grid=grid, block=layout.threads, shared=layout.shared.nbytes)


# The recurrent core


@stable_ids(interval="span")
@dataclass(frozen=True)
class RecurrentBackwardConfig:
    interval: int = 64


def _split_column(problem: BackwardProblem) -> tuple[int, int, int]:
    """`split_row` for a pass by keys, whose lines are columns. A pair that is rotated stays together."""
    lanes, runs, lines = split_row(problem.dim_v)
    return lanes, runs, max(lines, 1 + problem.traits.rotates)


class RecurrentBackward(BackwardKernel[RecurrentBackwardConfig]):
    name = "recurrent"

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> RecurrentBackwardConfig:
        return RecurrentBackwardConfig()

    def operand_dtype(self, traits: Traits) -> DType:
        return traits.accumulator

    def count_partials(self, problem: BackwardProblem, config: RecurrentBackwardConfig) -> int:
        return max(ceil_div(problem.dim_k, _split_column(problem)[2]), 1)

    def launch_core(self, context: Context, config: RecurrentBackwardConfig, core: Core) -> None:
        program, problem, traits = context.program, context.problem, context.traits_of(core.inputs)
        names = ("q", "k", "v", *("a", "b") * traits.rwkv, *["log_decay"] * traits.per_key_decay)
        targets = {name: getattr(core.gradients, name) for name in names}
        # Later passes read what earlier ones wrote, so it is not rounded until the end.
        grads = {name: stand_in(program, view, traits.accumulator) for name, view in targets.items()}
        u = program.scratch(core.do.shape, traits.accumulator) if traits.dplr else None
        du = program.scratch(core.do.shape, traits.accumulator) if traits.rwkv else grads["v"]
        shape = (context.count_checkpoints(context.interval), problem.heads, problem.dim_v, problem.dim_k)
        h = program.scratch(shape, traits.accumulator) if core.inputs.log_decay else None
        wide = (core.do, *grads.values(), *(getattr(core.inputs, name) for name in names))
        vectors = all(view.vectorizable(RUN) for view in wide)

        def run(kernel: KernelRef[RecurrentBackwardLayout], *, by_keys: bool) -> None:
            lanes, runs, lines = _split_column(problem) if by_keys else split_row(problem.dim_k)
            count = problem.dim_k if by_keys else problem.dim_v
            threads = recurrent_threads(count, lanes, lines)
            tiles = max(ceil_div(count, threads // lanes * lines), 1)
            states = {"h0": core.h0, "dht": core.dht, "dh0": core.dh0, "h": h}
            if by_keys:
                states = {name: view and view.swapaxes(2, 3) for name, view in states.items()}
            work = core.scratch(u=u, du=du, ddt=None, **states)
            params = context.params(core._replace(gradients=Inputs(**grads)), work, tiles)
            arguments = Arguments(params=params, interval=context.interval, scale=context.scale)
            layout = RecurrentBackwardLayout(traits, core.do.dtype, lanes, runs, lines, vectors)
            grid, shared = problem.sequences * problem.heads * tiles, REDUCTION_BYTES if lanes > 32 else 0
            program.launch(kernel, layout, arguments, grid=grid, block=threads, shared=shared)

        if traits.dplr:
            run(_RECURRENT_U, by_keys=False)
        run(_RECURRENT_DV, by_keys=False)
        run(_RECURRENT_DQ, by_keys=True)
        run(_RECURRENT_DK, by_keys=True)
        copy_back(program, *((view, grads[name]) for name, view in targets.items()))


BACKWARD_KERNELS = (ChunkedBackward(), RecurrentBackward())

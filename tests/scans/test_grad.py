"""What holds for all the sequence ops' gradients: layouts, boundaries, memory, and the compiled kernels."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100, KNOWN
from tests.scans import sequence_ops as ops
from tests.scans.calls import backward_programs, carried, op_of
from tests.support.checks import assert_close, random
from tests.support.compiling import float64_arithmetic

exhaustive = pytest.mark.exhaustive
every_op = pytest.mark.parametrize(
    "model", [ops.causal_conv1d, ops.mamba1_scan, ops.recurrent_attention, ops.rwkv8], ids=lambda model: model.__name__
)


@every_op
def test_any_strides(backend, rng, model):
    def scattered(array):
        """Its rows run backwards through memory, with NaN between them."""
        room = nk.asarray(np.full((len(array), 2 * array.shape[1], *array.shape[2:]), np.nan, array.dtype))
        room[:, ::-2] = array
        return room[:, ::-2]

    given = carried(rng, model, model(rng, np.float32, 2, 19))
    (y, _), pullback = nk.vjp(op_of(model), **given)
    dy, moved = random(rng, y.shape, y.dtype), {name: scattered(given[name]) for name in given if name in ops.TOKENS}
    wanted, found = pullback(dy), nk.vjp(op_of(model), **given | moved)[1](scattered(dy))
    for name in moved:
        assert_close(found[name], wanted[name], 1e-6)


def mamba1(dtype, batch=4, length=4096, channels=4096, size=16, groups=1):
    tokens = dict.fromkeys(("x", "dt", "z"), ((batch, length, channels), dtype))
    projections = dict.fromkeys("BC", ((batch, length, groups, size), dtype))
    return tokens | projections | {"A": ((channels, size), "f"), "D": ((channels,), "f"), "dt_softplus": True}


def wide(dtype, shape=(1, 128, 1, 32768), values=256, keyed=False):
    return {"q": (shape, dtype), "v": ((*shape[:3], values), dtype), "decay": (shape[2 : 3 + keyed], "f")}


def convolution(dtype, taps=4):
    return {"x": ((4, 4096, 4096), dtype), "weight": ((4096, taps), dtype), "activation": "silu"}


def scratch_bytes(op, given):
    return sum(program.scratch_bytes for program in backward_programs(H100, op, given))


def test_no_state_is_kept_for_each_token():
    tokens = 4 * 4096 * 4096
    assert scratch_bytes(nk.mamba1_scan, mamba1(nk.bfloat16)) < 11 * tokens  # of the 64 that states would take
    with nk.options(kernel="fused"):  # without the shipped table, which halves the chunk
        assert scratch_bytes(nk.mamba1_scan, mamba1(nk.bfloat16)) < 7 * tokens
    assert scratch_bytes(nk.mamba1_scan, mamba1(nk.bfloat16, size=256)) < 20 * tokens
    given = wide(np.float32, (1, 8192, 4, 2048), keyed=True)
    assert scratch_bytes(nk.rwkv8, given) < 5 * 4 * 8192 * 4 * 2048  # five times q, of the 256 that states would take


def test_the_quadratic_form_needs_no_more_than_linear_memory():
    short, long = (scratch_bytes(nk.dense_causal_attention, wide(nk.bfloat16, (1, n, 4, 512))) for n in (2**14, 2**16))
    assert long < 4.5 * short


SPILLS = {"nk_selective_scan_bwd_fused": 160, "nk_wide_bwd_recurrent": 64, "nk_wide_bwd_triangle": 64}
"""In bytes. These fill the registers with states or sums, and keep a few addresses in memory between chunks."""

CALLS = {
    "mamba1": (nk.mamba1_scan, mamba1(nk.bfloat16)),
    "convolution": (nk.causal_conv1d, convolution(nk.bfloat16)),
    "bdh": (nk.recurrent_attention, wide(np.float32)),
    "mamba1 in segments": (nk.mamba1_scan, mamba1(np.float32, 1, channels=768, size=32)),
    "many taps": (nk.causal_conv1d, convolution(np.float16, 8)),
    "rwkv8": (nk.rwkv8, wide(np.float32, keyed=True)),
    "long rwkv8": (nk.rwkv8, wide(nk.bfloat16, (1, 4096, 4, 2048), keyed=True)),
    "panels": (nk.dense_causal_attention, wide(np.float16, (1, 2048, 4, 2048))),
}


@pytest.mark.parametrize("hardware", KNOWN, ids=lambda card: card.architecture)
@pytest.mark.parametrize("call", CALLS)
def test_plans_fit_each_card(hardware, call):
    launches = [launch for program in backward_programs(hardware, *CALLS[call]) for launch in program.launches]
    assert 0 < max(launch.geometry.shared_bytes for launch in launches) <= hardware.shared_per_block


@pytest.mark.parametrize(
    "call", [name if i == 0 else pytest.param(name, marks=exhaustive) for i, name in enumerate(CALLS)]
)
def test_compiled(call):
    launches = [launch for program in backward_programs(H100, *CALLS[call]) for launch in program.launches]
    binaries = {launch.source: launch.binary() for launch in launches if "_bwd" in launch.source.builder.id}
    assert binaries
    for binary in binaries.values():
        resources = binary.resources
        spill = SPILLS.get(binary.name, 0)
        assert resources.spilled_bytes <= spill and resources.stack_bytes <= spill, binary.name
        assert not resources.warnings
        assert set(float64_arithmetic(binary)) <= {"cvt.rn.f32.f64"}  # eps is passed as a float64
        assert "atom." not in binary.ptx


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("name", ["mamba1_scan", "mamba2_scan"])
def test_a_gate_of_minus_infinity_passes_nothing_back(backend, name):
    shapes = {
        "mamba1_scan": ((1, 4, 8), (1, 4, 8), (8, 4), (1, 4, 4)),
        "mamba2_scan": ((1, 4, 1, 8), (1, 4, 1), (1,), (1, 4, 1, 8)),
    }
    x, dt, A, B = (np.ones(shape, np.float32) for shape in shapes[name])
    y, pullback = nk.vjp(getattr(nk, name), x, dt, -A, B, B, z=-np.inf * x)
    assert not y.any() and not any(gradient.any() for gradient in pullback(x).values())

"""What holds for the kernels of several scans: their definitions, grids, compilation and dtypes."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100, KNOWN
from numbakern.call.explain import program_of
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check
from tests.support.compiling import compiled, float64_arithmetic

exhaustive = pytest.mark.exhaustive


@pytest.mark.targets("numpy", gpu=False)
def test_definitions_against_values_worked_out_in_closed_form(backend):
    x = np.array([1.0, 2, 3])
    y = nk.causal_conv1d(x.reshape(1, 3, 1), [[10.0, 1]], [0.5], initial_state=[[[7.0]]])
    assert y.ravel().tolist() == [71.5, 12.5, 23.5]
    ones = np.ones((1, 3, 1))
    np.testing.assert_allclose(
        nk.mamba1_scan(x.reshape(1, 3, 1), 2 * ones, [[-np.log(2) / 2]], ones, 3 * ones, D=[1.0]).ravel(), [7, 17, 28.5]
    )
    q, v = x.reshape(1, 3, 1, 1), np.array([4.0, 8, 16]).reshape(1, 3, 1, 1)
    for op in (nk.recurrent_attention, nk.dense_causal_attention):
        assert op(q, v, [0.5]).ravel().tolist() == [0, 4, 27]
        assert op(q, v).ravel().tolist() == [0, 8, 60]
    y, state = nk.rwkv8(q, v, [[0.5]], eps=1e-30, return_state=True)
    np.testing.assert_allclose([*y.ravel(), state.rho.item(), state.n.item()], [0, 4, 7.2, 57, 4.25])


def test_a_long_sequence_of_a_small_batch_fills_the_card():
    x, B, q = (
        np.empty((1, 16384, 256), np.float32),
        np.empty((1, 16384, 16), np.float32),
        np.empty((1, 16384, 4, 64), np.float32),
    )
    for op, arguments in ((nk.mamba1_scan, (x, x, x[0, :256, :16].copy(), B, B)), (nk.recurrent_attention, (q, q))):
        assert (
            max(launch.geometry.grid[0] for launch in program_of(op, arguments, {}, H100).launches[:2])
            >= H100.multiprocessors
        )


def _typical_calls():
    flat, half = np.empty((4, 4096, 512), np.float32), np.empty((4, 4096, 4096), nk.bfloat16)
    rates, q = np.empty((4096, 16), np.float32), np.empty((1, 128, 1, 32768), np.float32)
    yield "cumsum", nk.cumsum, (flat,), {}
    yield "recurrence", nk.linear_recurrence, (flat, flat), {"axis": 1}
    yield "convolution", nk.causal_conv1d, (half, half[0, :, :4].copy()), {"activation": "silu"}
    yield (
        "mamba1",
        nk.mamba1_scan,
        (half, half, rates, half[..., :16], half[..., :16]),
        {"z": half, "dt_softplus": True},
    )
    yield "bdh", nk.recurrent_attention, (q, q[..., :256]), {"return_state": True}


@pytest.mark.parametrize(
    "hardware",
    [card if card is H100 else pytest.param(card, marks=exhaustive) for card in KNOWN],
    ids=lambda card: card.name,
)
@pytest.mark.parametrize("call", list(_typical_calls()), ids=lambda call: call[0])
def test_typical_calls_compile_cleanly(hardware, call):
    _, op, arguments, keywords = call
    for binary in compiled(hardware, op, *arguments, **keywords):
        assert not float64_arithmetic(binary), binary.name


@exhaustive
@pytest.mark.parametrize(
    ("model", "others"),
    [
        (ops.mamba1_scan, {"z": np.float64, "dt": np.float16, "B": nk.bfloat16, "A": np.float16}),
        (ops.causal_conv1d, {"weight": np.float64, "bias": np.float16}),
        (ops.rwkv8, {"v": nk.bfloat16, "decay": np.float64}),
    ],
)
def test_other_operands_do_not_set_the_dtype(backend, rng, model, others):
    given = model(rng, np.float32, 2, 19)
    check(model, given | {name: given[name].astype(dtype) for name, dtype in others.items()})

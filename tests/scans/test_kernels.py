"""Each kernel of the convolution, Mamba-1 and the wide-key ops, at the edges that are its own."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100, KNOWN
from numbakern.call.explain import program_of
from numbakern.scans.wide.plans.quadratic import PanelsConfig
from numbakern.scans.wide.plans.recurrent import RecurrentConfig
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check, expected, with_random_state
from tests.support.checks import assert_close, epsilon, guarded
from tests.support.compiling import compiled, float64_arithmetic

both = pytest.mark.targets("sm_90", "numpy")
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("length", "size"), [(21, 3), (1, 7), (9, 140), (5, 0), pytest.param(200, 60, marks=exhaustive)]
)
def test_mamba1_of_any_state_size(backend, rng, length, size):
    given = ops.mamba1_scan(rng, np.float32, 1, length, 70, size, 1)
    check(ops.mamba1_scan, with_random_state(rng, ops.mamba1_scan, given))


@both
def test_mamba1_with_no_options(backend, rng):
    given = ops.mamba1_scan(rng, np.float32, 2, 20)
    check(
        ops.mamba1_scan,
        {"x": given["x"], "dt": abs(given["dt"]), "A": given["A"]} | {n: given[n][:, :, 0] for n in "BC"},
    )


@both
def test_softplus_keeps_the_digits_of_small_and_large_steps(backend, rng):
    given = ops.mamba1_scan(rng, np.float32, 1, 2, 10)
    dt = np.array([-30, -12, -7, -1, 0, 0.3, 2, 15, 90, 1e4], np.float32)
    ones = {name: np.ones_like(given[name]) for name in "xBC"}
    given |= ones | {"dt": np.zeros_like(given["dt"]), "dt_bias": dt, "A": np.full_like(given["A"], -np.inf)}
    state = nk.mamba1_scan(**given, return_state=True)[1]
    np.testing.assert_allclose(state[0, :, 0], np.logaddexp(dt.astype(float), 0), rtol=3e-6)


@pytest.mark.parametrize("model", [ops.recurrent_attention, ops.rwkv8], ids=["bdh", "rwkv8"])
@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        (13, {"heads": 1, "keys": 530, "values": 3, "value_heads": 1}),
        (270, {"keys": 37, "values": 131, "value_heads": 1}),
    ],
    ids=["wide", "long"],
)
def test_triangle(backend, rng, model, length, sizes):
    with nk.options(kernel="triangle"):
        check(model, model(rng, np.float32, 1, length, **sizes))


@pytest.mark.parametrize("kernel", ["triangle", "recurrent"])
def test_rwkv8_with_decays_whose_inverse_powers_overflow(backend, rng, kernel):
    given = ops.rwkv8(rng, np.float32, 1, 128)
    given["decay"][:, :3] = 0, 1e-9, 1
    given["q"] += 0.1
    with nk.options(kernel=kernel):
        check(ops.rwkv8, given)


def test_recurrent_blocks_take_several_slices_of_the_keys(backend, rng):
    given = ops.recurrent_attention(rng, np.float32, 1, 11, keys=300, values=130)
    with options.override(kernel="recurrent", config=RecurrentConfig(16, 4)):
        check(ops.recurrent_attention, with_random_state(rng, ops.recurrent_attention, given))


@both
@pytest.mark.parametrize("dtype", [np.float32, nk.bfloat16, pytest.param(np.float64, marks=exhaustive)])
def test_dense_attention_in_panels(backend, rng, dtype):
    given = ops.recurrent_attention(rng, dtype, 2, 45, value_heads=1)
    want = expected(ops.recurrent_attention, given)[0]
    with options.override(kernel="panels", config=PanelsConfig(24)), guarded(want.shape, dtype) as y:
        assert_close(
            nk.dense_causal_attention(**given, out=y), want, epsilon(dtype) * (1 if dtype is nk.bfloat16 else 4)
        )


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


@pytest.mark.gpu
def test_mamba1_definition_against_transformers(rng):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.mamba.modeling_mamba").mamba_selective_scan
    given = ops.mamba1_scan(rng, np.float32, 2, 50, groups=1)
    given |= {name: given[name][:, :, 0] for name in "BC"}
    tensors = {name: torch.from_numpy(value) for name, value in given.items() if name != "dt_softplus"}
    x, dt, B, C, z = (tensors[name].mT for name in ("x", "dt", "B", "C", "z"))
    y = theirs(x, dt, tensors["A"], B, C, D=tensors["D"], z=z, delta_bias=tensors["dt_bias"], delta_softplus=True)
    assert_close(y.mT.numpy(), expected(ops.mamba1_scan, given)[0], 1e-6, 4e-5)


def test_attention_holds_no_square_of_scores():
    def scratch(length):
        q = np.empty((1, length, 1, 64), np.float32)
        return program_of(nk.dense_causal_attention, (q, q), {}, H100).scratch_bytes

    assert scratch(1 << 16) < 2**32 // 4 and scratch(1 << 16) <= 10 * scratch(1 << 13)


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

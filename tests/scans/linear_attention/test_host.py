"""The definitions against values worked out by hand, the checks of arguments, and the choice of kernel."""

import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import hardware
from numbakern.call.explain import program_of
from tests.scans.linear_attention.models import BF16, OPS, expected, inputs, stand_ins, tokens_of, with_random_state
from tests.support.checks import assert_close
from tests.support.compiling import compiled, float64_arithmetic


@pytest.fixture(autouse=True)
def _on_the_host():
    with nk.options(backend="numpy"):
        yield


def one_head(*tokens):
    return np.array(tokens, float)[None, :, None]


def test_mamba2_by_hand():
    x, dt, keys = one_head([1], [2]), one_head(1, 2), one_head([1], [1])
    y, state = nk.mamba2_scan(x, dt, [math.log(0.5)], 3 * keys, keys, D=[10.0], return_state=True)
    assert_close(state.ravel(), [3 / 4 + 12], 1e-15)
    assert_close(y.ravel(), [3 + 10, 3 / 4 + 12 + 20], 1e-15)


def test_mamba3_by_hand():
    """Each token rotates the keys by 90°: k is (0, 1) and then (-1, 0), and the second q is (-1, -1)."""
    x, dt, B, C = one_head([4], [8]), one_head(1, 1), one_head([1, 0], [1, 0]), one_head([1, 0], [1, 1])
    angles = one_head([math.pi / 2], [math.pi / 2])
    y, state = nk.mamba3_scan(x, dt, [math.log(0.5)], B, C, one_head(0.5, 0.25), angles, return_state=True)
    assert_close(state.matrix.ravel(), [-0.25 * 8, 0.5 * (0.5 * 4 + 0.75 * 4)], 1e-15)
    assert_close(y.ravel(), [2, 2 - 2.5], 1e-15)
    assert_close(np.concatenate([state.phase, state.last_k, state.last_x], axis=None), [math.pi, -1, 0, 8], 1e-15)


def test_mamba3_without_its_additions_is_mamba2(rng):
    given = inputs(rng, "mamba3", np.float64)
    plain = [given[name] for name in ("x", "dt")] + [given["A"][0, 0], given["B"], given["C"]]
    assert_close(
        nk.mamba3_scan(*plain, np.ones_like(given["dt"]), given["angles"][..., :0]), nk.mamba2_scan(*plain), 1e-15
    )


def test_linear_attention_is_a_masked_product(rng):
    given = inputs(rng, "linear", np.float64, heads=1)
    q, k, v, summed = (x[0, :, 0] for x in (given["q"], given["k"], given["v"], given["log_decay"].cumsum(1)))
    want = np.tril(q @ k.T * np.exp(summed[:, None] - summed)) @ v / math.sqrt(32)
    assert_close(nk.linear_attention(**given)[0, :, 0], want, 1e-14)


def test_the_delta_rule_overwrites_a_key():
    key, v = one_head([1, 0], [1, 0], [1, 0]), one_head([5], [7], [1])
    y = nk.gated_delta_rule(key, key, v, one_head(0, 0, math.log(0.5)), one_head(1, 1, 0.5), scale=1)
    assert_close(y.ravel(), [5, 7, 3.5 + 0.5 * (1 - 3.5)], 1e-15)


def test_a_decay_for_each_key_comes_before_the_delta_rules_read():
    key, v = one_head([1, 1], [1, 1]), one_head([2], [0])
    log_decay = one_head([0, 0], [math.log(0.5), -math.inf])
    state = nk.gated_delta_rule(key, key, v, log_decay, one_head(1, 0.25), return_state=True)[1]
    assert_close(state.ravel(), [1 - 0.25, -0.25], 1e-15)


def test_rwkv7_holds_the_delta_rule(rng):
    given = inputs(rng, "delta", np.float64)
    k, log_decay = given["k"], np.broadcast_to(given["log_decay"][..., None], given["k"].shape)
    written = given["beta"][..., None] * k
    y, state = nk.rwkv7(given["q"], log_decay, written, given["v"], -np.exp(log_decay) * k, written, return_state=True)
    want, want_state = nk.gated_delta_rule(**given, scale=1, return_state=True)
    assert_close(y, want, 1e-14)
    assert_close(state.mT, want_state, 1e-14)


@pytest.mark.parametrize("model", OPS)
def test_packed_sequences_are_each_run_alone(rng, model):
    given = inputs(rng, model, np.float64, length=9)
    alone = [expected(model, tokens_of(given, *ends))[0] for ends in ((0, 4), (4, 9))]
    assert_close(OPS[model](**given, cu_seqlens=[0, 4, 4, 9]), np.concatenate(alone, axis=1), 1e-15)


def test_only_the_main_operands_set_the_dtype(rng):
    given = inputs(rng, "delta", BF16)
    assert nk.gated_delta_rule(**given | {"beta": given["beta"].astype(float)}).dtype == BF16
    assert nk.gated_delta_rule(**given | {"v": given["v"].astype(np.float16)}).dtype == np.float32
    given = inputs(rng, "mamba2", np.float32)
    assert nk.mamba2_scan(**given | {"x": given["x"].astype(np.float16)}).dtype == np.float16


@pytest.mark.parametrize("model", OPS)
def test_each_argument_is_named_when_it_is_wrong(rng, model):
    given = with_random_state(rng, model, inputs(rng, model, np.float32, length=3))
    for name, value in given.items():
        if isinstance(value, np.ndarray):
            with pytest.raises(ValueError, match=f"^{name} has shape .*; expected"):
                OPS[model](**given | {name: value[None]})
            with pytest.raises(TypeError, match=f"^{name} has dtype int64; expected"):
                OPS[model](**given | {name: value.astype(np.int64)})


@pytest.mark.parametrize(
    ("model", "change", "error", "message"),
    [
        ("linear", {"cu_seqlens": [0, 4]}, ValueError, "at most the 3 tokens"),
        ("linear", {"cu_seqlens": [1, 3]}, ValueError, "starts with 1"),
        ("linear", {"cu_seqlens": [0, 2, 1, 3]}, ValueError, "holds 1 after 2"),
        ("linear", {"cu_seqlens": [0.0, 3.0]}, TypeError, "cu_seqlens has dtype"),
        ("linear", {"cu_seqlens": [[0, 3]]}, ValueError, "cu_seqlens has shape"),
        ("linear", {"scale": "1"}, TypeError, "scale is '1'"),
        ("delta", {"v": np.ones((1, 3, 3, 8))}, ValueError, "a multiple of 2"),
        ("mamba2", {"B": np.ones((1, 3, 3, 8)), "C": np.ones((1, 3, 3, 8))}, ValueError, "divide the 2 heads"),
        ("mamba3", {"angles": np.ones((1, 3, 2, 17))}, ValueError, "at most 16 pairs"),
        ("mamba3", {"initial_state": np.ones(4)}, TypeError, "expected a tuple"),
        ("mamba3", {"initial_state": (None, np.ones((1, 2, 32, 32)), None, None)}, TypeError, "phase is None"),
    ],
)
def test_errors(rng, model, change, error, message):
    with pytest.raises(error, match=message):
        OPS[model](**inputs(rng, model, np.float32, length=3) | change)


def test_packing_needs_a_batch_of_one(rng):
    with pytest.raises(ValueError, match="batch of 2"):
        nk.rwkv7(**inputs(rng, "rwkv7", np.float32, batch=2, length=3), cu_seqlens=[0, 3])


@pytest.mark.parametrize(
    ("card", "dtype", "sizes", "kernel", "segmented"),
    [
        (hardware.H100, BF16, (4, 4096, 32, 128, 128), "chunked", False),
        (hardware.H100, BF16, (1, 65536, 4, 128, 128), "chunked", True),
        (hardware.H100, BF16, (64, 1, 32, 128, 128), "recurrent", False),
        (hardware.H100, BF16, (4, 4096, 32, 512, 128), "recurrent", False),
        (hardware.H100, np.float32, (1, 65536, 4, 128, 128), "chunked_bf16x6", True),
        (hardware.H100, np.float32, (64, 8, 32, 128, 128), "recurrent", False),
        (hardware.H100, np.float32, (128, 256, 32, 32, 32), "recurrent", False),
        (hardware.RTX_4090, np.float32, (1, 65536, 4, 128, 128), "recurrent", True),
        (hardware.RTX_4090, BF16, (4, 4096, 32, 256, 256), "chunked", False),
        (hardware.T4, np.float16, (4, 4096, 32, 128, 128), "recurrent", False),
    ],
)
def test_the_choice_of_kernel(rng, card, dtype, sizes, kernel, segmented):
    program = program_of(nk.gated_delta_rule, (), stand_ins(rng, "delta", dtype, *sizes), card)
    choice = program.choices[-1]
    assert (choice.kernel.name, choice.config.segments > 1) == (kernel, segmented)
    assert choice.config in list(choice.kernel.candidates(choice.problem, card))
    assert all(launch.geometry.shared_bytes <= card.shared_per_block for launch in program.launches)
    if segmented:
        assert program.launches[-2].geometry.grid[0] > 0.9 * card.multiprocessors
    elif kernel == "chunked":  # the second launch is the retry, and the scratch is its flags
        assert len(program.launches) == 2 and program.scratch_bytes <= 256 * sizes[0] * sizes[2]
    else:
        assert (len(program.launches), program.scratch_bytes) == (1, 0)


def test_lengths_share_their_binaries(rng):
    """They are a step's, the chunked kernel's, and that of the heads which it gives up."""
    programs = (
        program_of(nk.rwkv7, (), stand_ins(rng, "rwkv7", BF16, 2, n, 4, 64, 64), hardware.H100)
        for n in range(1, 300, 7)
    )
    assert len({launch.source for program in programs for launch in program.launches}) == 3


HEADS = {
    "mamba2": (128, 64),
    "mamba3": (128, 64),
    "keyed": (128, 128),
    "delta": (128, 128),
    "kimi": (128, 128),
    "rwkv7": (64, 64),
}


@pytest.mark.parametrize(
    ("model", "card"),
    [
        pytest.param(
            model,
            card,
            id=f"{model}-{card.architecture}",
            marks=[] if card is hardware.H100 and model in ("mamba3", "delta") else pytest.mark.exhaustive,
        )
        for model in HEADS
        for card in hardware.KNOWN
    ],
)
def test_the_tuned_shapes_compile_cleanly(rng, model, card):
    binaries = compiled(card, OPS[model], **stand_ins(rng, model, BF16, 8, 4096, 32, *HEADS[model]))
    assert not any(map(float64_arithmetic, binaries))
    assert any("mma.sync" in binary.ptx for binary in binaries) == (card is not hardware.T4)

"""Each backward kernel, forced, against the float64 definition. Most tests keep to one size, to share binaries."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.options import override
from numbakern.base.trees import present
from numbakern.scans.linear_attention.plans_bwd import ChunkedBackwardConfig
from tests.scans.linear_attention.grad_bounds import check, rms_bounds
from tests.scans.linear_attention.models import BF16, OPS, inputs, main_operand, with_random_state
from tests.support.checks import assert_close, epsilon, random, wide
from tests.support.gradients import check_differences

SIZE = {"keys": 24, "values": 24}
DTYPES = {"chunked": BF16, "recurrent": np.float32}
USUAL = ("mamba3", "delta", "kimi", "rwkv7")
"""Between them they reach every kernel."""
exhaustive = pytest.mark.exhaustive
models = pytest.mark.parametrize("model", [pytest.param(m, marks=() if m in USUAL else exhaustive) for m in OPS])


@pytest.fixture(params=DTYPES)
def dtype(request):
    """Forces each kernel in turn, and gives the dtype that it is the choice for."""
    with nk.options(kernel=request.param):
        yield DTYPES[request.param]


def gradients(model, given, dy):
    return nk.vjp(OPS[model], **given)[1](dy)


@models
def test_a_batch_with_states(backend, rng, model, dtype):
    length = 277 if dtype == BF16 else 67  # two segments, of which the first has three intervals; or two intervals
    given = inputs(rng, model, dtype, batch=2, length=length, **SIZE)
    check(model, with_random_state(rng, model, given))


@models
def test_packed_sequences_start_inside_chunks_and_intervals(backend, rng, model, dtype):
    borders = np.array([0, 0, 3, 3, 4, 68, 85, 85], np.int32)
    given = inputs(rng, model, dtype, length=85, **SIZE) | {"cu_seqlens": borders}
    check(model, with_random_state(rng, model, given))


@pytest.mark.parametrize("model", ["mamba3", "delta"])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_shared_inputs_sum_their_gradients(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=19, heads=4, groups=2, **SIZE)
    if model == "mamba3":
        given |= {"A": given["A"][0, 0], "angles": given["angles"][:, :, :1]}
    check(model, given, only_dy=True)


@pytest.mark.parametrize("packed", [False, True])
def test_mamba3_with_no_states_rotates_in_the_core(backend, rng, packed):
    given = inputs(rng, "mamba3", BF16, length=277, heads=1, **SIZE)  # three segments, or sequences that cut chunks
    check("mamba3", given | ({"cu_seqlens": [0, 0, 3, 150, 277]} if packed else {}), only_dy=True)


@exhaustive
@pytest.mark.parametrize(
    ("dtype", "keys", "values", "pairs", "config"),
    [
        (BF16, 128, 64, 32, ChunkedBackwardConfig(96, 8, 2)),
        (BF16, 136, 40, 68, ChunkedBackwardConfig(32, 8, 2)),
        (np.float16, 100, 130, 40, ChunkedBackwardConfig(48, 4, 1)),
        (BF16, 72, 24, 8, ChunkedBackwardConfig(16, 4, 1, 2)),
    ],
)
def test_mamba3_with_no_states_in_other_sizes(backend, rng, dtype, keys, values, pairs, config):
    given = inputs(rng, "mamba3", dtype, length=277, heads=1, keys=keys, values=values)
    del given["z"]  # its forward pass would be given the config too
    given["angles"] = rng.uniform(-2, 3, (1, 277, 1, pairs)).astype(np.float32 if pairs % 8 or pairs == 32 else dtype)
    dy = random(rng, given["x"].shape, dtype)
    with nk.options(backend="numpy"):
        wanted = gradients("mamba3", {name: wide(value) for name, value in given.items()}, wide(dy))
    pullback, bounds = nk.vjp(nk.mamba3_scan, **given)[1], rms_bounds(dtype)
    with override(kernel="chunked", config=config):
        got = pullback(dy)
    for name, want in wanted.items():
        rms = bounds.get(name, bounds[...])
        assert_close(got[name], want, rms, 25 * rms)


@pytest.mark.parametrize("model", ["delta", "kimi", "rwkv7", pytest.param("keyed", marks=exhaustive)])
def test_steep_and_infinite_decays(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=50, **SIZE)
    steep, cleared = np.s_[:, 3:12], np.s_[:, 15:34:9]
    given["log_decay"][steep], given["log_decay"][cleared] = -20, -np.inf
    assert not check(model, given)["log_decay"][cleared].any()


def test_an_infinite_rate_leaves_the_steps_finite(backend, rng, dtype):
    given = inputs(rng, "mamba3", dtype, length=20, **SIZE)
    given["A"][:, 7] = -np.inf
    check("mamba3", given)


@pytest.mark.parametrize("model", USUAL)
def test_a_neighbouring_sequence_cannot_leak_in(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=20, **SIZE) | {"cu_seqlens": [0, 3, 13, 20]}
    dy = random(rng, main_operand(given).shape, dtype)
    clean = gradients(model, given, dy)
    for value in (dy, *given.values()):
        if np.ndim(value) >= 3:
            value[:, :3] = value[:, 13:] = np.nan
    for name, gradient in gradients(model, given, dy).items():
        if gradient.ndim >= 3:
            assert_close(gradient[:, 3:13], clean[name][:, 3:13], 0)


@pytest.mark.parametrize("empty", ["batch", "length"])
@pytest.mark.parametrize("model", ["mamba3", "delta"])
def test_no_tokens(backend, rng, model, dtype, empty):
    check(model, with_random_state(rng, model, inputs(rng, model, dtype, **SIZE, **{empty: 0})))


def test_sizes_that_are_no_whole_vectors(backend, rng):
    given = inputs(rng, "delta", BF16, length=21, keys=19, values=27)
    given["v"] = nk.asarray(given["v"][:, ::-1])[:, ::-1]
    dy = random(rng, given["v"].shape, BF16)
    got = gradients("delta", given, dy)
    with nk.options(backend="numpy"):
        wanted = gradients("delta", {name: wide(value) for name, value in given.items()}, wide(dy))
    for name, want in wanted.items():
        assert_close(got[name], want, 2 * epsilon(BF16))


@exhaustive
def test_float16_with_more_values_than_a_warp_can_carry(backend, rng):
    given = inputs(rng, "linear", np.float16, length=101, heads=1, keys=8, values=130)
    with nk.options(kernel="chunked"):
        check("linear", with_random_state(rng, "linear", given))


@pytest.mark.parametrize("model", [pytest.param(name, marks=() if name == "mamba3" else exhaustive) for name in OPS])
@pytest.mark.parametrize(("keys", "values"), [(0, 6), (6, 0)])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_a_head_with_no_keys_or_no_values(backend, rng, model, keys, values):
    given = inputs(rng, model, np.float32, length=3, keys=keys, values=values)
    check(model, given)
    check(model, with_random_state(rng, model, given))


@exhaustive
def test_float64_with_a_block_for_each_column(backend, rng):
    given = inputs(rng, "delta", np.float64, length=3, heads=1, keys=3, values=520)
    check("delta", with_random_state(rng, "delta", given))


@exhaustive
@pytest.mark.parametrize("model", OPS)
@pytest.mark.parametrize(("keys", "values"), [(5, 3), (72, 130), (136, 40)])
def test_other_sizes(backend, rng, model, dtype, keys, values):
    """With one head, the gradient of `A` would be one sum, which may cancel to far less than its terms."""
    given = inputs(rng, model, dtype, length=101 if dtype == BF16 else 5, heads=4, keys=keys, values=values)
    check(model, with_random_state(rng, model, given))


@exhaustive
@pytest.mark.parametrize(("keys", "values"), [(520, 2), (2, 520)])
def test_very_wide_heads(backend, rng, keys, values):
    given = inputs(rng, "mamba3", np.float32, length=3, heads=1, keys=keys, values=values)
    check("mamba3", with_random_state(rng, "mamba3", given))


@exhaustive
@pytest.mark.parametrize("model", OPS)
def test_float64_passes_central_differences(backend, rng, model):
    given = with_random_state(rng, model, inputs(rng, model, np.float64, length=3, heads=1, keys=6, values=3))
    check_differences(OPS[model], **given, return_state=True)


@exhaustive
@pytest.mark.targets("sm_75", "sm_80")
@pytest.mark.parametrize("model", ["mamba2", "delta", "rwkv7"])
def test_float16_on_older_cards(backend, rng, model):
    check(model, with_random_state(rng, model, inputs(rng, model, np.float16, length=70, **SIZE)))


@exhaustive
def test_a_state_may_outgrow_float16(backend, rng):
    given = inputs(rng, "linear", np.float16, length=70, **SIZE)
    given |= {"q": given["q"] / 64, "initial_state": 1e5 * random(rng, (1, 2, 24, 24), np.float32)}
    dy = random(rng, given["v"].shape, np.float16) / 64
    with nk.options(backend="numpy"):
        want = gradients("linear", {name: wide(value) for name, value in given.items()}, wide(dy))
    for name, gradient in gradients("linear", given, dy).items():
        assert_close(gradient, want[name], 2 * epsilon(np.float16))


@exhaustive
@pytest.mark.parametrize("config", [ChunkedBackwardConfig(48, 4, 1, 2), ChunkedBackwardConfig(16, 8, 2)], ids=repr)
@pytest.mark.parametrize("model", ["linear", "rwkv7"])
def test_other_pipelines(backend, rng, model, config):
    given = inputs(rng, model, BF16, length=277, **SIZE)
    dy, pullback = random(rng, given["v"].shape, BF16), nk.vjp(OPS[model], **given)[1]
    with override(kernel="chunked", config=config):
        got = pullback(dy)
    for pair in zip(*(present(tuple(each.values())) for each in (got, pullback(dy))), strict=True):
        assert_close(*pair, 2 * epsilon(BF16))

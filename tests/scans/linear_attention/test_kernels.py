"""Each kernel, forced, against the float64 definition. Most tests keep to one size, so that they share binaries."""

import array

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.options import override
from numbakern.scans.linear_attention.plans import ChunkedConfig, RecurrentConfig
from tests.scans.linear_attention.models import (
    BF16,
    OPS,
    assert_same_run,
    check,
    each_part,
    expected,
    inputs,
    some,
    tokens_of,
    with_random_state,
)
from tests.support.checks import assert_close, wide

SIZE = {"keys": 24, "values": 24}
DTYPES = {"chunked": BF16, "recurrent": np.float32}


@pytest.fixture(params=DTYPES)
def dtype(request):
    """Forces each kernel in turn, and gives the dtype that it is the choice for."""
    with nk.options(kernel=request.param):
        yield DTYPES[request.param]


@pytest.mark.parametrize("model", OPS)
def test_a_batch_with_initial_states(backend, rng, model, dtype):
    length = 277 if dtype == BF16 else 11  # five iterations, so that the stages are used again
    check(model, with_random_state(rng, model, inputs(rng, model, dtype, batch=2, length=length, **SIZE)))


@pytest.mark.parametrize("model", OPS)
def test_packed_sequences_start_inside_chunks(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=41, **SIZE) | {"cu_seqlens": np.array([0, 0, 3, 3, 4, 41, 41], np.int32)}
    given = with_random_state(rng, model, given)
    state = check(model, given)[1]
    empty = [each_part(lambda part: nk.asnumpy(part)[[0, 2, 5]], each) for each in (state, given["initial_state"])]
    np.testing.assert_equal(*empty)


@pytest.mark.parametrize("model", ["mamba3", "delta"])
def test_a_neighbouring_sequence_cannot_leak_in(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=20, **SIZE) | {"cu_seqlens": [0, 13, 20]}
    clean = OPS[model](**given)
    for value in given.values():
        if np.ndim(value) >= 3:
            value[:, 13:] = np.nan
    assert_close(OPS[model](**given)[:, :13], clean[:, :13], 0)


@pytest.mark.parametrize("kind", [list, np.array, lambda values: array.array("i", values)])
def test_boundaries_on_the_host_are_checked(backend, rng, kind):
    given = {name: nk.asarray(value) for name, value in inputs(rng, "delta", BF16, length=20).items()}
    with pytest.raises(ValueError, match="holds 21; expected at most the 20 tokens"):
        nk.gated_delta_rule(**given, cu_seqlens=kind([0, 7, 21]))


@pytest.mark.parametrize("model", some(OPS, "mamba3", "delta"))
def test_whole_split_and_stepped_runs_agree(backend, rng, model):
    given = inputs(rng, model, BF16, length=65, heads=1, **SIZE)
    want = expected(model, given)
    for ends in ([65], [64, 65], range(1, 66)):
        pieces, state = [], None
        for start, end in zip([0, *ends], ends, strict=False):
            y, state = OPS[model](**tokens_of(given, start, end), initial_state=state, return_state=True)
            pieces.append(y)
        assert_same_run((np.concatenate(pieces, axis=1), state), want, BF16)


@pytest.mark.parametrize("model", some(OPS, "mamba3", "delta"))
def test_segments(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=90, heads=1, **SIZE) | {"cu_seqlens": np.array([0, 20, 20, 90])}
    with in_segments(dtype, 4):
        check(model, with_random_state(rng, model, given))


def in_segments(dtype, segments):
    return override(config=ChunkedConfig(2, segments=segments) if dtype == BF16 else RecurrentConfig(segments))


@pytest.mark.parametrize("model", some(OPS, "delta"))
@pytest.mark.parametrize("borders", [None, [0, 5, 5, 70, 87, 190, 191], [0, 64, 193], [0, 40, 80, 120, 160]], ids=str)
def test_each_sequence_is_cut_by_its_own_length_and_forgets_nothing(backend, rng, model, dtype, borders):
    """The segments have 16 tokens. The decays and the delta rule's weights are so small that the first token counts."""
    given = inputs(rng, model, dtype, batch=1 if borders else 2, length=193, heads=1, **SIZE)
    for name in {"log_decay", "A", "beta", "b"} & set(given):
        given[name] /= 16
    with in_segments(dtype, 13):
        check(model, with_random_state(rng, model, given | ({"cu_seqlens": np.array(borders)} if borders else {})))


@pytest.mark.parametrize("borders", [[0, 90, 10, 96], [7, 20, 30, 96], [0, -5, 80, 96], [0, 3, 9, 500]], ids=str)
def test_bad_borders_of_sequences_that_are_cut_raise(backend, rng, dtype, borders):
    given = inputs(rng, "delta", dtype, length=96, heads=1, **SIZE)
    with in_segments(dtype, 6), pytest.raises(ValueError, match="cu_seqlens"):
        nk.asnumpy(nk.gated_delta_rule(**given, cu_seqlens=nk.asarray(borders), return_state=True)[0])


def test_one_graph_cuts_whichever_sequence_is_long(backend, rng):
    given = inputs(rng, "delta", BF16, length=96, heads=1, **SIZE)
    arrays = {name: nk.asarray(value) for name, value in given.items()}
    with in_segments(BF16, 6):
        graph = nk.capture(lambda cu: nk.gated_delta_rule(**arrays, cu_seqlens=cu), nk.asarray([0, 32, 64, 96]))
        for borders in ([0, 90, 93, 96], [0, 1, 2, 80], [0, 32, 64, 96]):
            want = expected("delta", given | {"cu_seqlens": np.array(borders)})[0]
            assert_close(graph(nk.asarray(borders)), want, 2**-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "keys"), [(np.float32, 130), (np.float32, 600), (np.float64, 70), (np.float32, 0)])
@pytest.mark.parametrize("model", ["delta", "mamba3"])
def test_segments_of_other_sizes(backend, rng, model, kind, keys):
    with override(kernel="recurrent", config=RecurrentConfig(3)):
        check(model, inputs(rng, model, kind, length=35, heads=1, keys=keys, values=5))


@pytest.mark.parametrize("model", some(("keyed", "kimi", "rwkv7"), "kimi"))
@pytest.mark.parametrize("kind", [BF16, pytest.param(np.float16, marks=pytest.mark.exhaustive)])
def test_keys_that_decay_at_every_rate(backend, rng, model, kind):
    """The fast path must have served, since the recurrent kernel's bits are others."""
    given = inputs(rng, model, kind, length=50, **SIZE)
    given["log_decay"] *= np.geomspace(1e-2, 1e4, 24, dtype=np.float32)
    given["log_decay"][rng.random(given["log_decay"].shape) < 0.02] = -np.inf
    given = with_random_state(rng, model, given)
    y = check(model, given)[0]
    with nk.options(kernel="recurrent"):
        assert (wide(OPS[model](**given)) != wide(y)).any(axis=(0, 1, 3)).all()


@pytest.mark.parametrize("model", ["linear", "keyed"])
@pytest.mark.parametrize("log_decay", [-20, -np.inf])
def test_a_steep_decay_does_not_overflow(backend, rng, model, log_decay):
    decay = np.full_like(inputs(rng, model, BF16, length=128, heads=1, **SIZE)["log_decay"], log_decay)
    ones = np.ones((1, 128, 1, 24), BF16)
    assert_close(nk.linear_attention(ones, ones, ones, decay, scale=1 / 24), ones, 2**-8)


@pytest.mark.parametrize("model", ["linear", "keyed", "delta", "kimi", "rwkv7"])
def test_a_few_steep_decays_among_mild_ones(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=50, **SIZE)
    log_decay = given["log_decay"]
    log_decay[rng.random(log_decay.shape) < 0.05] = -70
    log_decay[:, 21, 0] = -np.inf
    check(model, given)


@pytest.mark.parametrize("model", ["delta", "kimi"])
def test_the_solve_is_stable_when_keys_repeat(backend, rng, model):
    given = inputs(rng, model, BF16, length=48, **SIZE)
    given["k"][:], given["beta"][:], given["log_decay"][:] = given["k"][:, :1], 1, 0
    assert_close(nk.gated_delta_rule(**given), expected("delta", given)[0], 2**-6, 2**-2)


def test_a_state_may_outgrow_float16(backend, rng):
    given = inputs(rng, "linear", np.float16, **SIZE)
    given["q"] *= 2**-8
    given["initial_state"] = 1e6 * rng.standard_normal((1, 2, 24, 24), np.float32)
    check("linear", given)


@pytest.mark.parametrize("model", some(OPS, "mamba2"))
def test_heads_share_groups(backend, rng, model, dtype):
    check(model, inputs(rng, model, dtype, length=19, heads=4, groups=None if model == "rwkv7" else 2, **SIZE))


def test_one_group_and_one_set_of_angles_for_all_heads(backend, rng, dtype):
    given = inputs(rng, "mamba3", dtype, length=19, groups=1, **SIZE)
    shared = {"B": given["B"][:, :, 0], "C": given["C"][:, :, 0], "angles": given["angles"][:, :, :1]}
    check("mamba3", given | shared | {"A": given["A"][0, 0]})


@pytest.mark.parametrize("model", some(OPS, "mamba3"))
def test_odd_sizes_are_not_read_beyond(backend, rng, model, dtype):
    given = inputs(rng, model, dtype, length=19, keys=21, values=19)
    for name, value in given.items():
        if np.ndim(value) == 4:
            padded = np.full((*value.shape[:3], 32), 1e30, value.dtype)
            padded[..., : value.shape[3]] = value
            given[name] = nk.asarray(padded)[..., : value.shape[3]]
    check(model, with_random_state(rng, model, given))


def test_strides(backend, rng, dtype):
    given = with_random_state(rng, "delta", inputs(rng, "delta", dtype, batch=2, length=19, **SIZE))
    given["q"] = nk.asarray(np.repeat(given["q"], 2, axis=3))[..., ::2]
    given["k"] = np.broadcast_to(given["k"][:1, :, :1], given["k"].shape)
    given["v"] = nk.asarray(given["v"])[:, ::-1]
    given["beta"] = nk.asarray(given["beta"].T.copy()).T
    given["initial_state"] = nk.asarray(given["initial_state"]).mT
    check("delta", given)


def test_a_state_is_updated_in_place(backend, rng, dtype):
    given = with_random_state(rng, "mamba2", inputs(rng, "mamba2", dtype, length=5, **SIZE))
    want, state = expected("mamba2", given), nk.asarray(given.pop("initial_state"))
    y = nk.mamba2_scan(**given, initial_state=state, return_state=True, out=(None, state))[0]
    assert_same_run((y, state), want, dtype)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"length": 0}, {"heads": 0}, {"values": 0}], ids=str)
def test_empty_inputs(backend, rng, sizes):
    given = inputs(rng, "mamba3", np.float32, **SIZE | {"length": 3, "groups": 1} | sizes)
    check("mamba3", with_random_state(rng, "mamba3", given))


@pytest.mark.parametrize("model", some(OPS, "mamba3"))
def test_float64(backend, rng, model):
    check(model, with_random_state(rng, model, inputs(rng, model, np.float64, length=7, **SIZE)))


@pytest.mark.targets("sm_75", gpu=False)
def test_the_oldest_card(backend, rng):
    check("rwkv7", inputs(rng, "rwkv7", np.float16, length=7, **SIZE))


@pytest.mark.targets("sm_89", gpu=False)
@pytest.mark.parametrize("model", some(OPS, "delta"))
def test_full_heads_on_a_card_with_little_shared_memory(backend, rng, model):
    with nk.options(kernel="chunked"):
        check(model, inputs(rng, model, np.float16, length=100, heads=3, keys=128, values=136))


@pytest.mark.parametrize("model", some(OPS, "delta"))
def test_more_keys_than_a_warp_holds(backend, rng, model):
    check(model, with_random_state(rng, model, inputs(rng, model, np.float32, length=4, heads=1, keys=1100, values=3)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", OPS)
@pytest.mark.parametrize(("keys", "values"), [(1, 1), (60, 60), (256, 72), (320, 8)])
@pytest.mark.parametrize("kind", [BF16, np.float16])
def test_head_sizes(backend, rng, model, keys, values, kind):
    batch = max(8 // values, 1)  # the RMS of a few outputs is too noisy to bound closely
    check(model, with_random_state(rng, model, inputs(rng, model, kind, batch, keys=keys, values=values)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("gates", [BF16, np.float64])
@pytest.mark.parametrize("model", ["mamba3", "rwkv7"])
def test_gates_and_states_of_other_dtypes(backend, rng, model, gates, dtype):
    given = with_random_state(rng, model, inputs(rng, model, dtype, **SIZE))
    for name in {"dt", "A", "trapezoid", "angles", "D", "log_decay", "initial_state"} & set(given):
        given[name] = each_part(lambda part: wide(part).astype(gates), given[name])
    check(model, given)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [ChunkedConfig(2, 3), ChunkedConfig(1, 1), ChunkedConfig(2, 2, 4)], ids=str)
def test_other_pipelines(backend, rng, config):
    with override(kernel="chunked", config=config):
        check("mamba3", inputs(rng, "mamba3", BF16, length=277, **SIZE))

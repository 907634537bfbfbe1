"""Faults of recurrences and of attention, for every op that has a state or a softmax."""

import numpy as np
import pytest

import numbakern as nk
from tests.hardening.catalogue import SIZES, each_op, leaves, mapped, resident, same_bits

pytestmark = [pytest.mark.targets("numpy", exhaustive=["sm_90"]), pytest.mark.compiles]
F16 = np.float16
each_recurrence = each_op(lambda op: op.keeps_state)
each_packed = each_op(lambda op: op.keeps_state and op.name != "linear_recurrence")
each_attention = each_op(lambda op: "softcap" in op.options)


def tokens(op, arrays, start, stop):
    return {name: x[:, start:stop] if op.arrays[name].axes.startswith("BT") else x for name, x in arrays.items()}


@each_recurrence
@pytest.mark.parametrize("cuts", [[], [64], range(1, 65)], ids=["whole", "64+1", "steps"])
def test_stepping_agrees_with_scanning(backend, op, cuts):
    arrays, state, pieces = op.inputs(F16, B=1, T=65), None, []
    for start, stop in zip([0, *cuts], [*cuts, 65], strict=True):
        y, state = op(tokens(op, arrays, start, stop), initial_state=state)
        pieces.append(y)
    op.assert_close((np.concatenate(pieces, 1), state), op.oracle(arrays), F16)


@each_recurrence
def test_no_tokens_leave_the_state(backend, op):
    _, state = op(op.inputs(F16))
    assert same_bits(op(op.inputs(F16, T=0), initial_state=state)[1], state)


@each_packed
def test_packed_sequences_equal_each_run_alone(backend, op):
    """Some are empty, and the others start inside a chunk."""
    borders = [0, 0, 3, 3, 22, 65]
    arrays = op.inputs(F16, B=1, T=65)
    states = mapped(lambda x: x.astype(np.float32), op.oracle(op.inputs(F16, seed=1, B=len(borders) - 1))[1])
    y, last = op(arrays, cu_seqlens=borders, initial_state=states)
    for index, start in enumerate(borders[:-1]):
        row, stop = np.s_[index : index + 1], borders[index + 1]
        first, final = (mapped(lambda x, row=row: x[row], each) for each in (states, last))
        op.assert_close((y[:, start:stop], final), op.oracle(tokens(op, arrays, start, stop), initial_state=first), F16)


def has_tokens(op, name):
    return name in op.arrays and op.arrays[name].axes.startswith("BT")


def run_with_gradients(op, arrays, dy, **keywords):
    """The results, and the gradients for `dy` and a cotangent of ones for the state."""
    options = {name: values[0] for name, values in op.options.items()}
    (y, state), pullback = nk.vjp(op.function, **arrays, **options | keywords)
    return y, state, pullback(dy, mapped(lambda x: np.ones(x.shape, x.dtype), state))


@each_packed
@pytest.mark.parametrize("dtype", [F16, np.float32])
@pytest.mark.parametrize("borders", [[0, 1, 2], [0, 3, 22, 22], [0, 0]], ids=str)
def test_tokens_after_the_last_border_are_padding(backend, op, dtype, borders):
    arrays, end = op.inputs(dtype, B=1, T=41), borders[-1]
    dy = np.random.default_rng(1).standard_normal(op.oracle(arrays)[0].shape).astype(dtype)
    with nk.options(backend="numpy"):
        alone = run_with_gradients(op, tokens(op, arrays, 0, end), dy[:, :end], cu_seqlens=borders)
    for x in (dy, *(x for name, x in arrays.items() if has_tokens(op, name))):
        x[:, end:] = np.nan
    y, state, gradients = run_with_gradients(op, arrays, dy, cu_seqlens=nk.asarray(borders))
    pairs = [(y, alone[0], True), *((*pair, False) for pair in zip(leaves(state), leaves(alone[1]), strict=True))]
    pairs += [(gradients[name], want, has_tokens(op, name)) for name, want in alone[2].items()]
    for got, want, padded in pairs:
        got = nk.asnumpy(got)
        if padded:
            assert not got[:, end:].any()
            got = got[:, :end]
        bound = (8 if dtype == F16 else 64) * np.finfo(dtype).eps * np.abs(want).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False)


@each_packed
@pytest.mark.parametrize(
    ("borders", "message"),
    [
        ([17, 21], "starts with 17; expected 0"),
        ([-1, 21], "starts with -1; expected 0"),
        ([0, -5, 2**31 - 1, 7, 21], "holds -5 after 0; expected it never to fall"),
        ([0, 20, 3, 21], "holds 3 after 20; expected it never to fall"),
        ([0, 7, 22], "holds 22; expected at most the 21 tokens"),
        ([0, 2**40, 9, -(2**62)], f"holds {2**40}; expected at most the 21 tokens"),
    ],
    ids=str,
)
def test_bad_borders_give_one_error_wherever_they_are(backend, op, borders, message):
    arrays = op.inputs(F16, B=1, T=21)
    for given in (borders, nk.asarray(borders)):
        with pytest.raises(ValueError, match=f"^{op.function.__name__}: cu_seqlens {message}"):
            op(arrays, cu_seqlens=given)
            nk.synchronize()


@each_packed
def test_bad_borders_with_no_tokens(backend, op):
    with pytest.raises(ValueError, match="cu_seqlens holds 3"):
        op(op.inputs(F16, B=1, T=0), cu_seqlens=nk.asarray([0, 3]))
        nk.synchronize()


@each_packed
@pytest.mark.targets(exhaustive=["sm_90"])
@pytest.mark.parametrize("borders", [[19, 20, 21], [0, 20, -7], [0, 2**40, 3]], ids=str)
def test_bad_borders_keep_the_gradients_in_bounds(backend, op, borders):
    """A backward pass may be launched before the host has heard of the forward one's fault."""
    options = {name: values[0] for name, values in op.options.items()} | {"return_state": False}
    arrays = resident(op.inputs(F16, B=1, T=21))
    y, pullback = nk.vjp(op.function, **arrays, **options, cu_seqlens=nk.asarray(borders))
    with pytest.raises(ValueError, match="cu_seqlens"):
        nk.synchronize()
    with pytest.raises(ValueError, match="cu_seqlens"):
        pullback(y)
        nk.synchronize()


@each_op(lambda op: op.arrays.keys() & {"log_decay", "A", "decay"})
@pytest.mark.parametrize("log", [-20, -np.inf])
def test_a_steep_decay_does_not_overflow(backend, op, log):
    arrays = op.inputs(F16, B=1, T=128)
    (name,) = arrays.keys() & {"log_decay", "A", "decay"}
    arrays[name][...] = np.exp(log) if name == "decay" else log
    want = op.oracle(arrays)
    assert all(np.isfinite(x).all() for x in leaves(want))
    op.assert_close(op(arrays), want, F16)


def attend(op, q, k, v, *, length=None, **keywords):
    """One head of one sequence, (tokens, D), in the op's own layout. Only the first `length` keys are real."""
    length = len(k) if length is None else length
    q, k, v = (np.broadcast_to(np.asarray(x, F16).reshape(len(x), -1), (len(x), SIZES["D"])).copy() for x in (q, k, v))
    if op.name == "varlen_attention":
        return op.function(q[:, None], k[:, None], v[:, None], [0, len(q)], [0, length], **keywords)[:, 0, 0]
    if op.name == "paged_attention":
        return op.function(q[None, None], k[None, :, None], v[None, :, None], [[0]], [length], **keywords)[0, 0, :, 0]
    return op.function(q[None, None], k[None, None], v[None, None], kv_lengths=[length], **keywords)[0, 0, :, 0]


@each_attention
def test_causal_is_aligned_bottom_right_and_a_query_may_see_no_key(backend, op):
    assert attend(op, [0, 0], np.ones(5), np.arange(5), causal=True).tolist() == [1.5, 2]
    assert attend(op, [0, 0, 0], np.ones(2), [4, 8], causal=True).tolist() == [0, 4, 6]


@each_attention
def test_a_window_counts_the_keys_beside_the_position(backend, op):
    assert attend(op, np.zeros(4), np.ones(4), np.arange(4), causal=True, window=(1, 0)).tolist() == [0, 0.5, 1.5, 2.5]


@each_attention
def test_nan_in_the_padding_changes_no_bit(backend, op, rng):
    q, k, v = rng.standard_normal((3, 16, SIZES["D"]))
    results = []
    for filler in (0, np.nan):
        k[13:] = v[13:] = filler
        results.append(attend(op, q[:2], k, v, length=13, causal=False))
    assert np.isfinite(results[0]).all() and same_bits(*results)


@each_attention
def test_any_real_score_counts(backend, op):
    assert attend(op, [-60000], [60000, 60000], [1, 3], causal=False).tolist() == [2]

"""State slots, on every sequence op: a call on slots equals the same call by value, and changes nothing else."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of
from tests.hardening.catalogue import BY_NAME, leaves, mapped, resident, same_bits
from tests.support.checks import epsilon, guarded, wide
from tests.support.compiling import compiled, float64_arithmetic

MATRIX_OPS = ("mamba2_scan", "mamba3_scan", "linear_attention", "gated_delta_rule", "kimi_delta_attention", "rwkv7")
NAMES = ("causal_conv1d", "mamba1_scan", *MATRIX_OPS, "recurrent_attention", "rwkv8")
SLOTS = 6
on_host = pytest.mark.targets("numpy", gpu=False)
both = pytest.mark.targets("numpy", "sm_90")


def ops(*usual):
    """All the ops, of which only any `usual` ones are not exhaustive."""
    marks = {name: [pytest.mark.exhaustive] * bool(usual and name not in usual) for name in NAMES}
    return pytest.mark.parametrize("op", [pytest.param(BY_NAME[name], marks=marks[name]) for name in NAMES], ids=repr)


def random_pool(op, arrays, slots=SLOTS, dtype=None):
    with nk.options(backend="numpy"):
        state = op(arrays, return_state=True)[1]
    rng = np.random.default_rng(1)
    return mapped(lambda part: rng.random((slots, *part.shape[1:])).astype(dtype or part.dtype), state)


def on_slots(op, arrays, pool, indices, **keywords):
    return op(arrays, state=pool, state_indices=indices, return_state=False, **keywords)


def check(op, arrays, indices, pool=None, layout=nk.asarray, cu_seqlens=None):
    """Compare with the definition by value in float64. A skipped sequence's tokens are NaN."""
    pool = random_pool(op, arrays) if pool is None else pool
    indices, dtype = np.asarray(indices), arrays[op.first].dtype
    batch, length = arrays[op.first].shape[:2]
    y, final = op.oracle(arrays | {"initial_state": mapped(lambda part: part[indices], pool)}, cu_seqlens=cu_seqlens)
    lengths = np.full(batch, length) if cu_seqlens is None else np.diff(cu_seqlens)
    skipped = indices < 0 if cu_seqlens is None else (0, np.flatnonzero(np.repeat(indices < 0, lengths)))
    y[skipped], first = 0, arrays[op.first].copy()
    first[skipped] = np.nan

    held = mapped(layout, pool)
    given = resident(arrays | {op.first: first})
    borders = None if cu_seqlens is None else nk.asarray(cu_seqlens)
    with guarded(y.shape, dtype) as out:
        assert on_slots(op, given, held, nk.asarray(indices), cu_seqlens=borders, out=out) is out
        op.assert_close(out, y, dtype)
        assert not wide(out)[skipped].any()
    runs = (indices >= 0) & (lengths > 0)
    for before, after, states in zip(leaves(pool), map(nk.asnumpy, leaves(held)), leaves(final), strict=True):
        coarsest = max(dtype, before.dtype, key=epsilon)
        op.assert_close(after[indices[runs]], states[runs], coarsest)
        assert same_bits(np.delete(after, indices[runs], 0), np.delete(before, indices[runs], 0))


@both
@ops()
def test_one_step(backend, op):
    check(op, op.inputs(np.float32, B=4, T=1), np.array([5, -1, 0, 2], np.int32))


@both
@ops()
def test_packed_sequences_with_an_empty_one_and_padding(backend, op):
    cu_seqlens = np.array([0, 1, 1, 19, 25, 26, 40])
    check(op, op.inputs(np.float32, B=1, T=43), [3, 1, 0, -1, 5, 4], cu_seqlens=cu_seqlens)


@both
@ops("mamba3_scan", "recurrent_attention")
def test_a_few_packed_steps_work_in_the_pool(backend, op):
    check(op, op.inputs(np.float32, B=1, T=4), [4, -1, 1], cu_seqlens=np.array([0, 2, 3, 4], np.int32))


@ops("mamba2_scan")
@pytest.mark.parametrize("dtype", [np.float32, nk.bfloat16], ids=lambda kind: kind.__name__)
def test_long_sequences(backend, op, dtype):
    check(op, op.inputs(dtype, B=2, H=1, T=270, E=16), [-1, 3])


@pytest.mark.parametrize("name", ["linear_attention", "gated_delta_rule"])
def test_a_step_on_keys_by_values_interleaves_its_threads(backend, name):
    op = BY_NAME[name]
    arrays = op.inputs(nk.bfloat16, T=2, D=128, E=40)
    launches = program_of(on_slots, (op, arrays, random_pool(op, arrays), [0, 1, 2]), {}, H100).launches
    assert launches[-1].source.config.interleave == 8
    check(op, arrays, [2, -1, 4])


def padded_slots(part):
    """As in an engine whose pages hold several layers' states."""
    return nk.asarray(np.stack([np.full_like(part, np.nan), part], 1))[:, 1]


def reversed_axes(part):
    return nk.asarray(np.ascontiguousarray(part.T[..., ::-1]))[..., ::-1].T


@pytest.mark.targets("numpy", "sm_90", exhaustive=["sm_75"])
@ops("causal_conv1d", "mamba1_scan", "rwkv8")
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(padded_slots, np.float32), (reversed_axes, np.float32), (padded_slots, nk.bfloat16), (nk.asarray, np.float64)],
    ids=["padded", "reversed", "bfloat16", "float64"],
)
def test_pools_of_any_strides_and_dtype(backend, op, layout, dtype):
    arrays = op.inputs(np.float32, T=1)
    check(op, arrays, np.array([4, -1, 1], np.int8), random_pool(op, arrays, dtype=dtype), layout)


@pytest.mark.targets("sm_75")
@ops("gated_delta_rule")
def test_float64_on_the_oldest_card(backend, op):
    check(op, op.inputs(np.float64, T=1), [4, -1, 1])


@both
@ops("mamba3_scan", "rwkv8")
@pytest.mark.parametrize("empty", "BTDE")
def test_an_empty_axis(backend, op, empty):
    arrays = op.inputs(np.float32, **{"T": 1, empty: 0}) if (op.name, empty) != ("rwkv7", "E") else op.inputs("f4", H=0)
    check(op, arrays, np.array([] if empty == "B" else [4, -1, 1], int))


@both
@ops("gated_delta_rule")
def test_a_numpy_state_without_indices_has_a_slot_for_each_sequence(backend, op):
    arrays = op.inputs(np.float32, T=1)
    pool = random_pool(op, arrays, 3)
    want = op.oracle(arrays | {"initial_state": pool})
    op.assert_close((on_slots(op, arrays, pool, None), pool), want, np.float32)


@both
@ops("causal_conv1d", "mamba3_scan")
@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 6, 1], "holds 6; expected -1, or one of the 6 slots of state"),
        ([0, -2, 2**40], "holds -2; expected -1"),
        ([2**32 + 1, 0, 2], "holds 4294967297; expected -1"),
        ([3, 1, 3], "holds 3 more than once"),
        ([3, 7, 3], "holds 3 more than once"),
        ([7, 3, 3], "holds 7; expected -1"),
    ],
)
def test_a_bad_index_raises_and_changes_no_state(backend, op, length, indices, message):
    arrays = op.inputs(np.float32, T=length)
    pool = random_pool(op, arrays)
    for place in (nk.asarray, np.asarray):
        held = mapped(nk.asarray, pool)
        with pytest.raises(ValueError, match=f"{op.function.__name__}: state_indices {message}"):
            nk.asnumpy(on_slots(op, resident(arrays), held, place(indices)))
        assert same_bits(held, pool)


@both
@ops("causal_conv1d", "rwkv8")
@pytest.mark.parametrize("indices", [[0, 1], [1, 1]])
def test_bad_borders_come_first_and_change_no_state(backend, op, indices):
    arrays = op.inputs(np.float32, B=1, T=4)
    pool = random_pool(op, arrays)
    held = mapped(nk.asarray, pool)
    with pytest.raises(ValueError, match="cu_seqlens holds 5"):
        nk.asnumpy(on_slots(op, resident(arrays), held, nk.asarray(indices), cu_seqlens=nk.asarray([0, 2, 5])))
    assert same_bits(held, pool)


@both
def test_many_sequences_and_slots(backend, rng):
    op, indices = BY_NAME["causal_conv1d"], rng.permutation(5000)[:300]
    arrays = op.inputs(np.float32, B=300, T=1, D=2)
    pool = random_pool(op, arrays, 5000)
    check(op, arrays, indices, pool)
    indices[[7, 299]] = 4999
    with pytest.raises(ValueError, match="holds 4999 more than once"):
        nk.asnumpy(on_slots(op, arrays, nk.asarray(pool), nk.asarray(indices)))


@pytest.mark.gpu
@ops()
def test_more_sequences_than_a_grids_short_axes_hold(rng, op):
    arrays = op.inputs(np.float32, B=65600, T=2, H=1, D=2, E=2)
    check(op, arrays, np.maximum(rng.permutation(66000)[:65600] - 300, -1), random_pool(op, arrays, 66000))


@pytest.mark.gpu
@ops()
@pytest.mark.parametrize("length", [1, 9])
def test_slots_beyond_32_bit_offsets(op, length):
    def far_apart(part):
        memory = nk.empty((len(part), 2**29 // part.itemsize + 64), part.dtype)[:, : part[0].size].reshape(part.shape)
        memory[...] = part
        return memory

    arrays = op.inputs(np.float32, T=length)
    pool = random_pool(op, arrays)
    largest = max(leaves(pool), key=np.size)
    check(op, arrays, [5, 0, 4], pool, lambda part: far_apart(part) if part is largest else nk.asarray(part))


@both
@ops("mamba2_scan")
def test_one_graph_serves_every_step(backend, op):
    arrays = op.inputs(np.float32, T=1)
    pool = random_pool(op, arrays)
    given, indices = resident(arrays), nk.asarray(np.full(3, -1, np.int32))
    replayed, called = (mapped(nk.asarray, pool) for _ in range(2))
    graph = nk.capture(lambda: on_slots(op, given, replayed, indices))
    for step in ([0, 1, 2], [2, -1, 5], [5, 0, -1]):
        indices[...] = np.array(step, np.int32)
        assert same_bits((graph(), replayed), (on_slots(op, given, called, indices), called))
    indices[...] = 4
    with pytest.raises(ValueError, match="holds 4 more than once"):
        nk.asnumpy(graph())
    assert same_bits(replayed, called)


@on_host
@ops()
def test_bad_arguments_are_named(backend, op):
    arrays = op.inputs(np.float32)
    pool, indices = random_pool(op, arrays), [0, 1, 2]
    read_only = mapped(lambda part: np.broadcast_to(part, part.shape), pool)
    for error, message, keywords in [
        (ValueError, "state_indices is given without state", {"state": None}),
        (ValueError, "return_state is given with state", {"return_state": True}),
        (ValueError, "initial_state is given with state", {"initial_state": pool}),
        (ValueError, r"state_indices has shape \(2,\); expected \(3,\)", {"state_indices": [0, 1]}),
        (TypeError, "state_indices has dtype float64", {"state_indices": [0.0, 1.0, 2.0]}),
        (ValueError, r"^state\S* has shape \(6, .*expected \(3,", {"state_indices": None}),
        (ValueError, r"^state\S* has shape", {"state": mapped(lambda part: part[..., 1:], pool)}),
        (TypeError, r"^state\S* has dtype int32", {"state": mapped(lambda part: part.astype(np.int32), pool)}),
        (ValueError, r"^state\S* is read-only", {"state": read_only}),
        (TypeError, r"^state\S* is list", {"state": mapped(np.ndarray.tolist, pool)}),
    ]:
        with pytest.raises(error, match=message):
            op(arrays, **{"state": pool, "state_indices": indices, "return_state": False} | keywords)
    with pytest.raises(ValueError, match=f"{op.function.__name__} has no gradient: state is given"):
        nk.vjp(op.function, **arrays, state=pool, state_indices=indices)
    assert same_bits(pool, random_pool(op, arrays))


@pytest.mark.parametrize("name", ["causal_conv1d", "mamba1_scan", "mamba2_scan", "gated_delta_rule", "rwkv7"])
def test_a_step_moves_no_state_through_scratch_memory(name):
    op = BY_NAME[name]
    arrays = op.inputs(nk.bfloat16, B=64, T=1, H=8, D=128, E=128)
    call = on_slots, op, arrays, random_pool(op, op.inputs("f4", B=1, T=1, H=8, D=128, E=128), 64), np.arange(64)
    program = program_of(call[0], call[1:], {}, H100)
    assert len(program.launches) == 2 and program.scratch_bytes == 4 * 64
    assert not any(map(float64_arithmetic, compiled(H100, *call)))

"""What holds for every sequence op: states, packing, strides and empty input."""

import itertools

import numpy as np
import pytest

import numbakern as nk
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import assert_same_run, check, each, expected, tokens_of, with_random_state

MODELS = [ops.causal_conv1d, ops.mamba1_scan, ops.recurrent_attention, ops.rwkv8]
pytestmark = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
both = pytest.mark.targets("sm_90", "numpy")


@both
@pytest.mark.parametrize("cuts", [(0, 65), (0, 64, 65), (0, 1, 2, 3, 5, 65)])
def test_whole_split_and_stepped_runs_agree(backend, rng, model, cuts):
    given = with_random_state(rng, model, model(rng, np.float32, 2, 65))
    pieces, state = [], given["initial_state"]
    for start, end in itertools.pairwise(cuts):
        piece = tokens_of(given, start, end) | {"initial_state": state}
        y, state = getattr(nk, model.__name__)(**piece, return_state=True)
        pieces.append(y)
    assert_same_run(model, (np.concatenate(pieces, 1), state), expected(model, given), np.float32)


@both
def test_packed_sequences_equal_each_run_alone(backend, rng, model):
    boundaries = np.array([0, 0, 3, 3, 4, 6, 29, 40, 40], np.int32)
    given = with_random_state(rng, model, model(rng, np.float32, 1, 40) | {"cu_seqlens": boundaries})
    y, state = getattr(nk, model.__name__)(**given, return_state=True)
    del given["cu_seqlens"]
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):

        def row(part, index=index):
            return part[index : index + 1]

        alone = expected(model, tokens_of(given, start, end) | {"initial_state": each(row, given["initial_state"])})
        assert_same_run(model, (y[:, start:end], each(row, state)), alone, np.float32)


def test_a_long_sequence_of_a_small_batch(backend, rng, model):
    check(model, with_random_state(rng, model, model(rng, np.float32, 1, 211)))


def test_any_strides_and_poison_beside_them(backend, rng, model):
    given = with_random_state(rng, model, model(rng, np.float32, 2, 21))
    want = expected(model, given)
    for name in given.keys() & ops.TOKENS:
        room = np.full((*given[name].shape[::-1], 2), np.nan, np.float32)
        room[::-1, ..., 1] = given[name].T
        given[name] = nk.asarray(room)[::-1, ..., 1].T
    assert_same_run(model, getattr(nk, model.__name__)(**given, return_state=True), want, np.float32)


@both
@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_input_leaves_the_state(backend, rng, model, batch, length):
    given = with_random_state(rng, model, model(rng, np.float32, batch, length))
    y, state = getattr(nk, model.__name__)(**given, return_state=True)
    assert y.shape[:2] == (batch, length)
    np.testing.assert_equal(ops.arrays_of(state), ops.arrays_of(given["initial_state"]))


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    "dtype",
    [nk.bfloat16, np.float64, pytest.param(np.float16, marks=pytest.mark.exhaustive)],
    ids=lambda kind: kind.__name__,
)
def test_dtypes_on_the_oldest_card(backend, rng, model, dtype):
    check(model, with_random_state(rng, model, model(rng, dtype, 2, 19)))


@pytest.mark.targets("numpy", gpu=False)
def test_each_array_of_a_wrong_shape_or_dtype_is_named(backend, rng, model):
    given, op = model(rng, np.float32, 1, 5), getattr(nk, model.__name__)
    for name, value in given.items():
        if isinstance(value, np.ndarray):
            with pytest.raises(ValueError, match=f"{name} has shape"):
                op(**given | {name: value[..., None, None]})
            with pytest.raises(TypeError, match=f"{name} has dtype int32"):
                op(**given | {name: value.astype(np.int32)})
    with pytest.raises(ValueError, match="cu_seqlens holds 6"):
        op(**given, cu_seqlens=[0, 6])
    with pytest.raises((ValueError, TypeError), match="initial_state"):
        op(**given, initial_state=np.ones(3))


@pytest.mark.gpu
def test_more_rows_than_a_grids_short_axes_hold(rng, model):
    sizes = {"channels": 2} if model in MODELS[:2] else {"heads": 1, "keys": 4, "values": 2, "value_heads": 1}
    check(model, model(rng, np.float32, 65600, 2, **sizes))

"""A pullback gives the gradient at the values that `vjp` saw, and all that it returns is the caller's to change."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import numbakern as nk
from numbakern.autodiff import rules
from numbakern.gemm.grouped.op import Route
from numbakern.runtime import backends
from numbakern.runtime.array import overlap
from tests.hardening.catalogue import OPS, leaves, mapped, resident, same_bits
from tests.support.checks import random

pytestmark = pytest.mark.targets("numpy", gpu=False)
SMALL = {"B": 2, "H": 2, "T": 5, "S": 7, "D": 8, "E": 8}
each_call = pytest.mark.parametrize(
    ("op", "choice"), [(op, choice) for op in OPS if op.function in rules.every() for choice in (0, -1)], ids=repr
)


def call_of(op, choice, **sizes):
    """The arrays on the host, with an initial state if the op takes one, and the other keywords."""
    arrays, options = op.inputs(np.float32, **SMALL | sizes), {name: each[choice] for name, each in op.options.items()}
    if op.keeps_state:
        arrays["initial_state"] = op.function(**arrays, **options | {"return_state": True})[1]
    return arrays, options


def cotangents_for(rng, result):
    if isinstance(result, Route):  # the experts' numbers have none
        result = result.weights
    return mapped(lambda x: nk.asarray(random(rng, x.shape, x.dtype)), result if type(result) is tuple else (result,))


def gradients(pullback, *cotangents):
    return tuple(pullback(*cotangents).values())


def overwrite(*trees):
    for array in leaves(trees):
        array[...] = np.nan if array.dtype.kind == "f" else 0


@each_call
@pytest.mark.parametrize("move", [dict, resident])
def test_arguments_results_and_gradients_may_change(backend, rng, op, choice, move):
    arrays, options = call_of(op, choice)
    arrays = move(arrays)
    result, pullback = nk.vjp(op.function, **arrays, **options)
    cotangents = cotangents_for(rng, result)
    first = gradients(pullback, *cotangents)
    want = mapped(nk.asnumpy, first)
    assert all(np.isfinite(gradient).all() for gradient in leaves(want))
    overwrite(*arrays.values(), result, first)
    assert same_bits(gradients(pullback, *cotangents), want)


@each_call
@pytest.mark.parametrize("sizes", [{}, {"B": 1, "H": 1, "T": 1}], ids=["many", "one"])
def test_no_two_arrays_share_memory(backend, rng, op, choice, sizes):
    arrays, options = call_of(op, choice, **sizes)
    arrays = resident(arrays)
    result, pullback = nk.vjp(op.function, **arrays, **options)
    cotangents = cotangents_for(rng, result)
    everything = leaves((*arrays.values(), result, cotangents, *(gradients(pullback, *cotangents) for _ in range(2))))
    assert not any(overlap(*pair) for pair in itertools.combinations(everything, 2))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_weight_is_stepped_before_the_pullback(backend):
    x, weight = nk.full((8, 16), 2, np.float32), nk.full((16, 8), 3, np.float32).T
    y, pullback = nk.vjp(nk.linear, x, weight, residual=nk.zeros((8, 8), np.float32))
    weight -= 1
    x += 5
    dy = nk.full(y.shape, 1, y.dtype)
    found = pullback(dy)
    dy *= 7
    assert [np.unique(nk.asnumpy(gradient)).tolist() for gradient in found.values()] == [[24], [16], [1]]


@pytest.mark.targets("numpy")
def test_a_captured_step_changes_its_weight_before_the_pullback(backend):
    def step(x):
        y, pullback = nk.vjp(nk.linear, x, weight, residual=x)
        weight[...] = 0
        return pullback(y)

    x, weight = nk.full((8, 8), 1, np.float32), nk.empty((8, 8), np.float32)
    replay = nk.capture(step, x)
    for value in (1, 2):
        weight[...] = value
        found = replay(x)
        assert (nk.asnumpy(found["x"]) == 8 * value * (8 * value + 1)).all()
        assert (nk.asnumpy(found["residual"]) == 8 * value + 1).all()


def test_host_masks_lengths_and_settings_may_change(backend, rng):
    q, k, v, dy = random(rng, (4, 2, 1, 6, 8), "f")
    mask, lengths, window, scale = rng.random((6, 6)) < 0.7, [6, 4], [3, 1], np.array(0.5)
    keywords = {"mask": np.broadcast_to(mask, (2, 1, 6, 6)), "kv_lengths": lengths, "window": window, "scale": scale}
    pullback = nk.vjp(nk.scaled_dot_product_attention, q, k, v, **keywords)[1]
    want = gradients(pullback, dy)
    mask[...], lengths[1], window[0], scale[...] = True, 6, 0, 2
    assert same_bits(gradients(pullback, dy), want)


@pytest.mark.parametrize("move", [lambda x: x, nk.asarray], ids=["host", "device"])
def test_a_quantized_weight_may_be_filled_again(backend, rng, move):
    x, weight = random(rng, (2, 3, 64), "f")
    quantized = nk.quantize(move(weight), "int4")
    want = np.ones((3, 3), "f") @ nk.asnumpy(nk.dequantize(quantized))
    pullback = nk.vjp(nk.linear, x, quantized)[1]
    nk.quantize(-2 * weight, "int4", out=quantized)
    np.testing.assert_allclose(nk.asnumpy(pullback(np.ones((3, 3)))["x"]), want, atol=1e-5)


def test_only_what_is_read_is_copied_and_only_once(backend, rng, monkeypatch):
    x = nk.asarray(random(rng, (64, 64), "f"))
    q, mask = x.reshape(4, 1, 32, 32), nk.zeros(32, "f")
    repeated = mask._derive(0, (4, 1, 32, 32), (0, 0, 0, 4), mask.dtype)
    held, adopt = [], backends.HOST.adopt
    monkeypatch.setattr(backends.HOST, "adopt", lambda memory: held.append(weakref.ref(memory)) or adopt(memory))

    def copies(*args, **keywords):
        held.clear()
        pullback = nk.vjp(*args, **keywords)[1]
        gc.collect()
        return pullback and sum(memory().size for memory in held if memory() is not None) // x.nbytes

    assert copies(nk.cumsum, x) == 0
    assert copies(nk.matmul, x, x) == copies(nk.softmax, x) == copies(nk.linear, x, x, residual=x.T) == 1
    assert copies(nk.scaled_dot_product_attention, q, q, q, mask=repeated) == 2


def test_a_pullback_does_not_keep_its_callers_arrays_alive(backend):
    x = nk.zeros(4, "f")
    y, pullback = nk.vjp(nk.softmax, x)
    watched = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [array() for array in watched] == [None, None]
    assert not nk.asnumpy(pullback(np.ones(4))["x"]).any()

"""`nk.capture`."""

import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest

import numbakern as nk

pytestmark = pytest.mark.targets("numpy", "sm_90")
F32 = np.float32


def test_a_replay_takes_new_arguments_and_returns_fresh_results(backend):
    weight = nk.asarray(2 * np.eye(4, dtype=F32))
    replay = nk.capture(lambda x: {"twice": x @ weight, "more": (x @ weight @ weight @ weight,)}, nk.zeros((4, 4), F32))
    results = [replay(nk.full((4, 4), value, F32)) for value in (1, 3)]
    assert [(float(each["twice"][0, 0]), float(each["more"][0][3, 3])) for each in results] == [(2, 8), (6, 24)]


def test_closed_over_arrays_are_used_in_place_and_capturing_has_no_effect(backend):
    total = nk.zeros((4, 4), F32)
    step = nk.capture(lambda x: nk.addmm(total, x, x, out=total), np.ones((4, 4), F32))
    assert not nk.asnumpy(total).any()
    results = [step(np.ones((4, 4), F32)) for _ in range(2)]
    assert [type(result) for result in results] == [np.ndarray] * 2
    assert [result[0, 0] for result in results] == [4, 8] and float(total[0, 0]) == 8


def test_it_keeps_what_it_uses_alive(backend):
    weights, x = [nk.full((4, 4), 1, F32)], nk.full((4, 4), 1, F32)
    replay = nk.capture(lambda x: x @ weights[0], x)
    weights[0] = nk.zeros((4, 4), F32)
    assert (nk.asnumpy(replay(x)) == 4).all()


@pytest.mark.parametrize("make", [np.asarray, nk.asarray])
def test_writes_to_an_argument_last(backend, make):
    def step(w, by):
        w -= by

    w, by = make(np.full(4, 5, F32)), make(np.ones(2, F32))
    replay = nk.capture(step, w[::2], by)
    assert nk.asnumpy(w).tolist() == [5] * 4
    replay(w[::2], by)
    assert nk.asnumpy(w).tolist() == [4, 5, 4, 5]
    replay(make(np.ones(2, F32)), np.broadcast_to(F32(1), 2))
    with pytest.raises(ValueError, match=r"args\[0\] is read-only"):
        replay(np.broadcast_to(F32(1), 2), by)


def test_arguments_may_share_memory_only_where_that_cannot_matter(backend):
    def step(w, x):
        w += x
        total[...] = w
        return x + w

    total, w = nk.zeros(2, F32), nk.full(2, 1, F32)
    replay = nk.capture(step, w, w)
    for arguments in ((w, w), (total, w), (w, total)):
        with pytest.raises(ValueError, match="shares memory with"):
            replay(*arguments)
    assert nk.asnumpy(w).tolist() == [1, 1]
    nk.capture(lambda w, x: np.add(w, x, out=w), w, w)(w, w)
    assert nk.asnumpy(w).tolist() == [2, 2]


def test_the_function_runs_once_and_its_scalars_are_frozen(backend):
    def step(x):
        settings["calls"] += 1
        return x * settings["factor"]

    settings, x = {"calls": 0, "factor": 2.0}, nk.full(2, 1, F32)
    replay = nk.capture(step, x)
    settings["factor"] = 3.0
    assert [nk.asnumpy(replay(x))[0] for _ in range(2)] == [2, 2] and settings["calls"] == 1


def test_rebinding_is_refused_and_undone(backend):
    first, second = nk.zeros(2, F32), nk.zeros(2, F32)
    state, model, log, h = {"h": first, "old": second}, SimpleNamespace(h=first), collections.deque(), first

    def in_dictionary(x):
        state["h"] = state["h"] + x
        return state["h"]

    def swap(x):
        state["h"], state["old"] = state["old"], state["h"]

    def attribute(x):
        model.h = x

    def variable(x):
        nonlocal h
        h = h + x

    cached = functools.cache(lambda: nk.zeros(2, F32))
    for step in (in_dictionary, swap, attribute, variable, log.append, lambda x: log.append(-x), lambda x: cached()):
        with pytest.raises(ValueError, match=r"inside nk\.capture.* write into one that exists"):
            nk.capture(step, first)
    assert state["h"] is model.h is h is first and state["old"] is second
    with pytest.raises(ValueError, match="'h' of an argument cannot be bound"):
        nk.capture(lambda state: state.update(h=-state["h"]), state)


def test_arrays_may_be_let_go(backend):
    held, names, last = [nk.zeros(2, F32) for _ in range(3)], {"old": nk.zeros(2, F32)}, nk.zeros(2, F32)

    def step(x):
        nonlocal last
        last = None
        del held[0], names["old"]
        return -x

    assert nk.capture(step, np.ones(2, F32))(np.ones(2, F32)).tolist() == [-1, -1]


def test_a_replay_can_be_captured_and_returns_objects(backend):
    total, x = nk.zeros(2, F32), nk.full(2, 1, F32)
    inner = nk.capture(lambda x: np.add(total, x, out=total), x)
    outer = nk.capture(lambda x: SimpleNamespace(y=inner(inner(x))), x)
    results = [outer(x), outer(x)]
    assert [nk.asnumpy(each.y)[0] for each in results] == [2, 6]


def test_other_libraries_ops_are_refused(backend):
    torch = pytest.importorskip("torch")
    tensor, x = torch.zeros(2, device="cuda" if backend == "cuda" else "cpu"), nk.zeros(2, F32)
    for step in (lambda x: tensor.add_(1), lambda x: x + tensor * 2, torch.from_dlpack):
        with pytest.raises(ValueError, match=r"inside nk\.capture"):
            nk.capture(step, x)
    assert not tensor.any()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_other_libraries_arrays_are_used_in_place(library):
    module = pytest.importorskip(library)
    theirs = module.ones((2, 2), dtype=module.float32, **{"device": "cuda"} if library == "torch" else {})
    replay = nk.capture(lambda: nk.relu(theirs[1]))
    theirs += 1
    assert nk.asnumpy(replay()).tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"inside nk\.capture"):
        nk.capture(lambda: theirs.__iadd__(1))
    assert theirs.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((4, 5), F32), 2), ValueError, r"args\[0\] has shape \(4, 5\); expected \(4, 4\)"),
        ((np.ones((4, 4)), 2), TypeError, r"args\[0\] has dtype float64"),
        ((np.ones((4, 4), F32), 3), ValueError, r"args\[1\] is 3; expected 2, since a scalar is frozen"),
        ((np.ones((4, 4), F32),), TypeError, "expected"),
    ],
)
def test_other_arguments_are_refused(backend, arguments, error, message):
    replay = nk.capture(lambda x, alpha: nk.addmm(x, x, x, alpha=alpha), np.ones((4, 4), F32), 2)
    with pytest.raises(error, match=message):
        replay(*arguments)


RATE, SETTINGS = np.array(0.5, F32), {"rate": np.array(0.5, F32)}


@pytest.mark.parametrize(
    "function",
    [
        nk.asnumpy,
        lambda x: x @ np.ones((4, 4), F32),
        lambda x: float(x[0, 0]),
        lambda x: nk.relu(x, out=np.ones((4, 4), F32)),
        lambda x: nk.relu(np.ones(4, F32)),
        lambda x: nk.synchronize(),
        lambda x: x * SETTINGS["rate"],
        lambda x: x.__setitem__(0, SETTINGS["rate"]),
        lambda x: nk.addmm(x, x, x, alpha=RATE),
        lambda x: nk.addmm(x, x, x, alpha=SETTINGS["rate"]),
    ],
)
def test_a_host_transfer_inside_is_an_error(backend, function):
    x = nk.full((4, 4), 1, F32)
    with pytest.raises(ValueError, match=r"inside nk\.capture"):
        nk.capture(function, x)
    assert (nk.asnumpy(x @ x) == 4).all()


@pytest.mark.gpu
def test_a_chain_with_tensor_maps_and_scratch_replays_on_any_stream(rng):
    torch = pytest.importorskip("torch")
    weight = nk.asarray(rng.standard_normal((257, 257)) / 16, nk.bfloat16)

    def chain(x):
        for _ in range(10):
            x = nk.linear(x, weight, activation="gelu", residual=x)
        return x

    x = nk.asarray(rng.standard_normal((300, 257)), nk.bfloat16)
    replay = nk.capture(chain, x)
    results = [replay(x, stream=stream) for stream in (None, torch.cuda.Stream(), torch.cuda.Stream())]
    assert {nk.asnumpy(result).tobytes() for result in results} == {nk.asnumpy(chain(x)).tobytes()}

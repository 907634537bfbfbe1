"""`nk.capture`."""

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


def test_it_keeps_what_it_uses_alive_and_leaves_its_arguments_alone(backend):
    def scratchy(x):
        x[0] = 0
        return x @ weights[0]

    weights, x = [nk.full((4, 4), 1, F32)], nk.full((4, 4), 1, F32)
    replay = nk.capture(scratchy, x)
    if backend == "cuda":
        weights.clear()
        weights.append(nk.zeros((4, 4), F32))
    assert nk.asnumpy(replay(x))[:, 0].tolist() == [0, 4, 4, 4]
    assert nk.asnumpy(x).all()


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


@pytest.mark.gpu
@pytest.mark.parametrize("function", [nk.asnumpy, lambda x: x @ np.ones((4, 4), F32), lambda x: float(x[0, 0])])
def test_a_host_transfer_inside_is_an_error(function):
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

"""The recurrences' gradients on the `numpy` back end, against central differences."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.trees import present
from tests.scans.linear_attention.models import OPS, inputs, with_random_state
from tests.support.gradients import check_differences

SIZE = {"keys": 7, "values": 3}


@pytest.fixture(autouse=True)
def _on_the_host():
    with nk.options(backend="numpy"):
        yield


def floats_of(given):
    return [name for name in given if name not in ("cu_seqlens", "dt_softplus")]


@pytest.mark.parametrize("model", OPS)
def test_a_batch_with_states_and_groups(rng, model):
    groups = None if model == "rwkv7" else 2
    given = inputs(rng, model, np.float64, batch=2, length=67, heads=4, groups=groups, **SIZE)
    given = with_random_state(rng, model, given)
    check_differences(OPS[model], **given, return_state=True, expect=floats_of(given))


@pytest.mark.parametrize("model", OPS)
def test_packed_sequences(rng, model):
    given = inputs(rng, model, np.float64, length=9, **SIZE) | {"cu_seqlens": np.array([0, 0, 3, 3, 4, 9, 9])}
    given = with_random_state(rng, model, given)
    check_differences(OPS[model], **given, return_state=True, expect=floats_of(given))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("mamba2", {"D": None, "z": None, "dt_bias": None, "dt_softplus": False}),
        ("mamba2", {"B": (2, 5, 7), "C": (2, 5, 7)}),
        ("mamba3", {"A": (2,), "angles": (2, 5, 1, 3)}),
        ("mamba3", {"angles": (2, 5, 2, 0)}),
        ("linear", {"log_decay": None, "scale": 0.3}),
        ("linear", {"log_decay": (2,)}),
        ("delta", {"scale": 2}),
    ],
)
def test_each_form_of_an_argument(rng, model, changes):
    changes = {name: -rng.random(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    check_differences(OPS[model], **inputs(rng, model, np.float64, batch=2, length=5, **SIZE) | changes)


def test_a_hand_worked_case():
    """y = (1·2, 1·(2/2 + 3)), and each output has a cotangent of 1."""
    ones, v = np.ones((1, 2, 1, 1)), np.array([2.0, 3.0]).reshape(1, 2, 1, 1)
    found = nk.vjp(nk.linear_attention, ones, ones, v, np.full((1, 2, 1), np.log(0.5)))[1](ones)
    wanted = {"q": [2, 4], "k": [3, 3], "v": [1.5, 1], "log_decay": [0, 1]}
    for name, values in wanted.items():
        assert found[name].ravel() == pytest.approx(values)


def test_parts_of_a_cotangent_may_be_left_out(rng):
    given = inputs(rng, "mamba3", np.float64, length=4, **SIZE)
    (y, state), pullback = nk.vjp(nk.mamba3_scan, **given, return_state=True)
    whole = pullback(y, state._make(part * (part is state.last_k) for part in state))
    np.testing.assert_equal(
        present(tuple(pullback(y, (None, None, state.last_k, None)).values())), list(whole.values())
    )

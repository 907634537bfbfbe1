"""The gradients of `causal_conv1d`."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans.calls import carried, check
from tests.scans.sequence_ops import causal_conv1d as model
from tests.support.gradients import check_differences

exhaustive = pytest.mark.exhaustive
BOUNDARIES = [0, 0, 1, 3, 60, 61, 61]


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("boundaries", [None, BOUNDARIES])
def test_definition(rng, activation, boundaries):
    given = model(rng, np.float64, 1 if boundaries else 2, 61, 3) | {"activation": activation}
    with nk.options(backend="numpy"):
        check_differences(nk.causal_conv1d, **given | {"bias": None}, expect={"x", "weight"})
        every = {"x", "weight", "bias", "initial_state"}
        check_differences(nk.causal_conv1d, **carried(rng, model, given, boundaries), expect=every)


@pytest.mark.parametrize("kernel", ["sliding", "direct"])
@pytest.mark.parametrize(("length", "boundaries"), [(61, None), (61, BOUNDARIES), (1, None)])
def test_kernels(backend, rng, kernel, length, boundaries):
    with nk.options(kernel=kernel):
        check(model, carried(rng, model, model(rng, np.float32, 1 if boundaries else 2, length), boundaries))


def test_many_taps(backend, rng):
    check(model, carried(rng, model, model(rng, np.float32, 1, 61, 5, 11), BOUNDARIES))


@exhaustive
@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    ("dtype", "channels", "taps", "activation"),
    [
        (nk.bfloat16, 12, 4, "silu"),
        (np.float16, 7, 1, None),
        (np.float64, 5, 3, "gelu"),
        (nk.bfloat16, 8, 7, "gelu_tanh"),
        (np.float16, 4, 9, "relu"),
    ],
)
def test_variants(backend, rng, dtype, channels, taps, activation):
    given = model(rng, dtype, 1, 61, channels, taps) | {"activation": activation}
    check(model, given | {"bias": None, "cu_seqlens": np.array(BOUNDARIES)})
    check(model, carried(rng, model, given, BOUNDARIES))


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=list("BTC"))
def test_empty(backend, rng, sizes):
    check(model, carried(rng, model, model(rng, np.float32, *sizes)))


def test_a_function_has_no_gradient(rng):
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="no gradient: activation is a function"):
        nk.vjp(nk.causal_conv1d, **model(rng, np.float32, 1, 3) | {"activation": lambda x: x * x})

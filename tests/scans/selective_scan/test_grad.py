"""The gradients of `mamba1_scan`."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.scans.selective_scan.plans import BackwardConfig, FusedBackward
from tests.scans.calls import carried, check
from tests.scans.sequence_ops import mamba1_scan as model
from tests.support.gradients import check_differences

exhaustive = pytest.mark.exhaustive
ROUNDINGS = 30
"""A card's exponential is good to 2 units in the last place, and the decays compound that."""


def plain(given):
    return {"x": given["x"], "dt": abs(given["dt"]), "A": given["A"]} | {name: given[name][:, :, 0] for name in "BC"}


@pytest.mark.parametrize("boundaries", [None, [0, 0, 3, 4, 75, 75]])
def test_definition(rng, boundaries):
    given = model(rng, np.float64, 1 if boundaries else 2, 75, 4, 3)
    with nk.options(backend="numpy"):
        check_differences(nk.mamba1_scan, **plain(given), expect={"x", "dt", "A", "B", "C"})
        every = {"x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state"}
        check_differences(nk.mamba1_scan, **carried(rng, model, given, boundaries), expect=every)


@pytest.mark.parametrize(
    ("batch", "length", "channels", "size", "boundaries"),
    [
        (2, 19, 134, 16, None),
        (1, 40, 10, 13, [0, 0, 17, 18, 40]),
        pytest.param(2, 1, 10, 16, None, marks=exhaustive),
        pytest.param(1, 5, 6, 0, None, marks=exhaustive),
    ],
)
def test_kernel(backend, rng, batch, length, channels, size, boundaries):
    check(model, carried(rng, model, model(rng, np.float32, batch, length, channels, size), boundaries), ROUNDINGS)


def test_segments(backend, rng, choose):
    with choose(FusedBackward, BackwardConfig(2, 128, 16, 3)):
        check(model, carried(rng, model, model(rng, np.float32, 1, 90), [0, 70, 70, 90]), ROUNDINGS)


@exhaustive
def test_a_state_of_several_slices(backend, rng):
    check(model, carried(rng, model, model(rng, np.float32, 1, 19, 6, 37)), ROUNDINGS)


@exhaustive
@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("dtype", [np.float64, np.float16, nk.bfloat16])
def test_other_dtypes(backend, rng, dtype):
    given = model(rng, dtype, 1, 35)
    check(model, carried(rng, model, given, [0, 20, 35]), ROUNDINGS)
    check(model, plain(given), ROUNDINGS)


@exhaustive
@pytest.mark.parametrize("config", [(1, 128, 16), (2, 128, 8)])
def test_other_configs(backend, rng, choose, config):
    with choose(FusedBackward, BackwardConfig(*config)):
        check(model, carried(rng, model, model(rng, nk.bfloat16, 2, 37, 134)))


def test_decays_that_underflow(backend, rng):
    given = model(rng, np.float32, 1, 20)
    given["A"][0], given["dt_bias"][:2] = -1e4, (3, 200)
    check(model, given, ROUNDINGS)


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=list("BTE"))
def test_empty(backend, rng, sizes):
    check(model, carried(rng, model, model(rng, np.float32, *sizes)))

"""The checks of gradients notice a wrong one."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.autodiff import rules
from numbakern.call.gradient import Rule
from tests.support.checks import random
from tests.support.gradients import check_against_numpy, check_differences

pytestmark = pytest.mark.targets("numpy", gpu=False)


def carry(x, initial_state):
    first, second = map(nk.asarray, initial_state)
    result = nk.asarray(x) * first, (first * second, second + 1)
    return result if isinstance(x, nk.Array) else (nk.asnumpy(result[0]), tuple(map(nk.asnumpy, result[1])))


def rule_of_carry(factor):
    def backward(step):
        (dy, (dfirst, dsecond)), (first, second) = step.cotangent, step.arguments["initial_state"]
        wrong = factor if first.dtype == np.float64 else 1
        state = dy * step.arguments["x"] + dfirst * second, (dfirst * first + dsecond) * wrong
        return {"x": dy * first, "initial_state": state}

    return Rule(carry, ("x", "initial_state"), backward)


@pytest.mark.parametrize("check", [check_differences, lambda *args: check_against_numpy(*args, rms=1e-6)])
def test_a_small_error_in_one_part_of_a_state_fails(backend, rng, monkeypatch, check):
    x, *state = (random(rng, (3, 5), np.float32) for _ in range(3))
    monkeypatch.setitem(rules.every(), carry, rule_of_carry(1))
    assert set(check(carry, x, tuple(state))) == {"x", "initial_state"}
    monkeypatch.setitem(rules.every(), carry, rule_of_carry(1.0001))
    with pytest.raises(AssertionError):
        check(carry, x, tuple(state))

"""The NumPy definitions against those of transformers and flash-linear-attention.

They are marked `gpu` because that is where PyTorch is installed. The oracles are plain PyTorch, on the host.
"""

import inspect

import numpy as np
import pytest

from tests.scans.linear_attention.models import expected, inputs, with_random_state
from tests.support.checks import assert_close

pytestmark = pytest.mark.gpu


def oracle(module, name):
    """Unwrapped, since transformers would hand the call to another library's kernel where it finds one."""
    return inspect.unwrap(getattr(pytest.importorskip(module), name))


def problem(rng, model, **sizes):
    """The arguments as tensors, and our result."""
    torch = pytest.importorskip("torch")
    given = inputs(rng, model, np.float32, batch=2, length=37, heads=4, keys=16, **sizes)
    given.pop("z", None)
    given = with_random_state(rng, model, given)
    tensors = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    return tensors, expected(model, given)


def assert_agree(ours, *theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other.numpy(), 1e-5, 3e-4)


def test_mamba2_against_transformers(rng):
    t, ours = problem(rng, "mamba2", groups=2)
    scan = oracle("transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan")
    settings = {"D": t["D"], "dt_bias": t["dt_bias"], "dt_softplus": True, "initial_states": t["initial_state"]}
    assert_agree(ours, *scan(t["x"], t["dt"], t["A"], t["B"], t["C"], 16, **settings, return_final_states=True))


def test_delta_rule_against_transformers(rng):
    t, ours = problem(rng, "delta")
    rule = oracle("transformers.models.qwen3_next.modeling_qwen3_next", "torch_recurrent_gated_delta_rule")
    assert_agree(ours, *rule(t["q"], t["k"], t["v"], t["log_decay"], t["beta"], t["initial_state"], True))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "name"), [("linear", "simple_gla"), ("keyed", "gla")])
def test_linear_attention_against_fla(rng, model, name):
    t, ours = problem(rng, model)
    naive = oracle(f"fla.ops.{name}.naive", f"naive_recurrent_{name}")
    state = {"initial_state": t["initial_state"], "output_final_state": True}
    assert_agree(ours, *naive(t["q"], t["k"], t["v"], t["log_decay"], **state))


@pytest.mark.exhaustive
def test_rwkv7_against_fla(rng):
    """fla's definition puts heads before time, scales r by K^-½, and keeps the transposed state."""
    t, ours = problem(rng, "rwkv7")
    naive = oracle("fla.ops.generalized_delta_rule.dplr.naive", "dplr_recurrence")
    r, k, v, a, b, log_decay = (t[name].transpose(1, 2) for name in ("r", "k", "v", "a", "b", "log_decay"))
    y, state = naive(r * r.shape[-1] ** 0.5, k, v, a, b, log_decay, t["initial_state"].mT, True)
    assert_agree(ours, y.transpose(1, 2), state.mT)

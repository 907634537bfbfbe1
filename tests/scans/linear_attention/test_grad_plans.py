"""What the backward pass would launch on cards that need not be present."""

import numpy as np
import pytest

from numbakern.base import hardware
from numbakern.call.explain import program_of
from numbakern.scans.linear_attention.grad import recurrence_gradients
from numbakern.scans.linear_attention.problem import Inputs, State
from tests.scans.linear_attention.models import BF16
from tests.support.compiling import compiled, float64_arithmetic

TUNED = {"mamba2": (128, 64), "mamba3": (128, 64), "delta": (128, 128), "rwkv7": (64, 64)}


def call(model, keys, values, dtype=BF16, tokens=(4, 4096, 32)):
    """The arguments and keywords, on arrays that are never touched."""
    k, v, gate = np.empty((*tokens, keys), dtype), np.empty((*tokens, values), dtype), np.empty(tokens, np.float32)
    rule, gates = {
        "mamba2": ("additive", {"log_decay": gate[0, 0], "dt": gate}),
        "mamba3": ("additive", {"log_decay": gate, "dt": gate, "beta": gate, "angles": k[..., : keys // 4]}),
        "delta": ("delta", {"log_decay": gate, "beta": gate}),
        "rwkv7": ("rwkv", {"log_decay": k, "a": k, "b": k}),
    }[model]
    return (v, Inputs(k, k, v, **gates), State(), State(), None), {"rule": rule}


def planned(card, *args, **kwargs):
    return program_of(recurrence_gradients, *call(*args, **kwargs), card)


@pytest.mark.parametrize("card", hardware.KNOWN, ids=lambda card: card.architecture)
@pytest.mark.parametrize("model", TUNED)
def test_every_size_has_a_plan_that_fits(model, card):
    for keys, values in ((8, 8), (64, 64), (128, 128), (256, 256), (100, 512)):
        program = planned(card, model, keys, values, tokens=(2, 300, 2))
        assert max(launch.geometry.shared_bytes for launch in program.launches) <= card.shared_per_block
        if max(keys, values) <= 128:
            assert program.choices[0].kernel.name == ("recurrent" if card is hardware.T4 else "chunked")


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("model", TUNED)
def test_no_state_is_kept_for_each_token(model, dtype):
    (keys, values), tokens = TUNED[model], 4 * 4096 * 32
    scratch = planned(hardware.H100, model, keys, values, dtype).scratch_bytes
    assert scratch < tokens * keys * values * np.dtype(dtype).itemsize / 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", TUNED)
def test_the_tuned_shapes_keep_to_their_registers(model):
    binaries = [launch.binary() for launch in planned(hardware.H100, model, *TUNED[model]).launches]
    assert not any(binary.resources.spilled_bytes for binary in binaries)
    assert not any(map(float64_arithmetic, binaries))
    assert sum("mma.sync" in binary.ptx for binary in binaries) == 3


def test_a_small_head_compiles_cleanly():
    arguments, keywords = call("delta", 24, 24)
    binaries = compiled(hardware.H100, recurrence_gradients, *arguments, **keywords)
    assert not any(map(float64_arithmetic, binaries))
    assert sum("mma.sync" in binary.ptx for binary in binaries) == 3

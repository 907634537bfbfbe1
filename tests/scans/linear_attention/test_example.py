"""The example's blocks: stepping agrees with one pass, and the first two agree with transformers."""

import numpy as np
import pytest

import numbakern as nk
from examples import mamba_blocks as example
from tests.support.checks import assert_close

WIDTH, PROMPT, LENGTH = 64, 37, 40


def run_block(model, weights, hidden, dtype):
    resident = example.upload(weights, dtype)
    return example.prefill_and_step(example.BLOCKS[model], resident, nk.asarray(hidden.astype(dtype)), PROMPT)


def test_stepping_agrees_with_one_pass(capsys):
    with nk.options(backend="numpy"):
        example.main(["--dtype", "float32", "--width", str(WIDTH), "--prompt", "9", "--steps", "3"])
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 3 and max(differences) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("model", example.BLOCKS)
def test_blocks_in_bfloat16(rng, model):
    weights, hidden = example.random_weights(model, WIDTH, rng), rng.standard_normal((2, LENGTH, WIDTH))
    with nk.options(backend="numpy"):
        want = run_block(model, weights, hidden, np.float32)
    assert_close(run_block(model, weights, hidden, nk.bfloat16), want, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["Mamba-1", "Mamba-2"])
def test_blocks_match_transformers(rng, model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "expand": example.EXPAND, "conv_kernel": example.TAPS}
    if model == "Mamba-1":
        config = transformers.MambaConfig(**sizes, state_size=example.MAMBA1_STATE, use_associative_scan=False)
        block = pytest.importorskip("transformers.models.mamba.modeling_mamba").MambaBlock(config, 0)
    else:
        heads = {"num_heads": example.EXPAND * WIDTH // example.HEAD_SIZE, "head_dim": example.HEAD_SIZE}
        config = transformers.Mamba2Config(
            **sizes, **heads, state_size=example.STATE, n_groups=example.GROUPS, chunk_size=16
        )
        block = pytest.importorskip("transformers.models.mamba2.modeling_mamba2").Mamba2Block(config, 0)
    weights, hidden = example.random_weights(model, WIDTH, rng), rng.standard_normal((2, LENGTH, WIDTH))
    block.load_state_dict({name: torch.from_numpy(value).float() for name, value in weights.items()})
    with torch.no_grad():
        want = block.eval()(torch.from_numpy(hidden).float()).numpy()
    assert_close(run_block(model, weights, hidden, np.float32), want, 1e-5)

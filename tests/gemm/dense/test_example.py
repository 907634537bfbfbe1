"""The example with real weights."""

import os

import pytest

from tests.support.processes import ROOT, finish, start_python


def minilm_weights():
    """The file that `MINILM_WEIGHTS` names, or else a download."""
    if path := os.environ.get("MINILM_WEIGHTS"):
        return path
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.targets(exhaustive=["sm_90"])
def test_a_real_layer_matches_float64_on_the_tuned_path(backend):
    script, tokens = ROOT / "examples/minilm_feed_forward.py", 4096 if backend == "cuda" else 128
    text = finish(start_python(script, minilm_weights(), "--tokens", tokens, NUMBAKERN_BACKEND=backend)).stdout
    assert "mma: relative error" in text and float(text.split()[-3]) < 5e-4

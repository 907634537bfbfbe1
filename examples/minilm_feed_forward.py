"""Run a feed-forward layer of all-MiniLM-L6-v2 with its real weights, from NumPy, and check it against float64.

    python examples/minilm_feed_forward.py [FILE.safetensors] [--tokens N]

With no file it downloads the model from Hugging Face, which needs the `examples` extra.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from safetensors import safe_open

import numbakern as nk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYER = "encoder.layer.0."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("weights", nargs="?", help="the model's safetensors file")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    if arguments.weights is None:
        from huggingface_hub import hf_hub_download

        arguments.weights = hf_hub_download(MODEL, "model.safetensors")
    with safe_open(Path(arguments.weights).expanduser(), "numpy") as file:
        names = [f"{LAYER}{block}.dense.{part}" for block in ("intermediate", "output") for part in ("weight", "bias")]
        up, up_bias, down, down_bias = (file.get_tensor(name).astype(np.float16) for name in names)
        embeddings = file.get_slice("embeddings.word_embeddings.weight")[: arguments.tokens]

    # Real token embeddings, normalised as the layer's input is.
    x = ((embeddings - embeddings.mean(1, keepdims=True)) / embeddings.std(1, keepdims=True)).astype(np.float16)
    hidden = nk.linear(x, up, up_bias, activation="gelu")
    y = nk.linear(hidden, down, down_bias, residual=x)

    before = x.astype(np.float64) @ up.astype(np.float64).T + up_bias
    want = (before * 0.5 * (1 + np.vectorize(math.erf)(before / math.sqrt(2)))) @ down.astype(np.float64).T
    want += down_bias + x.astype(np.float64)
    error = np.linalg.norm(y - want) / np.linalg.norm(want)
    kernel = nk.explain(nk.linear, x, up, up_bias, activation="gelu").kernel
    print(f"{len(x)} tokens on {nk.backend()}, kernel {kernel}: relative error {error:.1e} against float64")
    if not error < np.finfo(np.float16).eps:
        raise SystemExit("That is more than float16's rounding explains.")


if __name__ == "__main__":
    main()

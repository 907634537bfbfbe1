"""Print each format's bits per weight and its error on a real model: the table of docs/quantization.md.

    python examples/quantization_error.py [weights.safetensors]

With no argument it downloads SmolLM2-135M-Instruct (270 MB), which needs the `examples` extra.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import numbakern as nk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES: list[tuple[str, dict[str, Any]]] = [
    ("int8", {}),
    ("int8", {"group_size": 128}),
    ("q8_0", {}),
    ("fp8_e4m3", {}),
    ("fp8_e4m3", {"group_size": (128, 128)}),
    ("fp8_e5m2", {}),
    ("q4_1", {}),
    ("int4", {}),
    ("int4", {"group_size": 128}),
    ("int4", {"symmetric": True}),
    ("q4_0", {}),
    ("nvfp4", {}),
    ("mxfp4", {}),
    ("ternary", {}),
    ("binary", {}),
]


def linear_weights(path: Path) -> list[np.ndarray]:
    """The matrices of the linear layers. Embeddings and norms are usually left as they are."""
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name in sorted(file.keys()) if "embed" not in name]
        return [file.get_tensor(name) for name in names if len(file.get_slice(name).get_shape()) == 2]


def measure(weights: list[np.ndarray], format: str, settings: dict[str, Any]) -> tuple[float, float, float]:
    """Bits per weight, and the RMS error over the RMS weight: of all the matrices together, and of the worst."""
    nbytes, errors, energies = 0, [], []
    for weight in weights:
        q, exact = nk.quantize(weight, format, **settings), weight.astype(np.float32)
        nbytes += q.nbytes
        errors.append(np.square(nk.dequantize(q) - exact).sum(dtype=np.float64))
        energies.append(np.square(exact).sum(dtype=np.float64))
    bits = 8 * nbytes / sum(weight.size for weight in weights)
    return bits, np.sqrt(sum(errors) / sum(energies)), np.sqrt(np.max(np.divide(errors, energies)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Print each format's size and error on a model's weights.")
    parser.add_argument("path", nargs="?", help=f"a safetensors file; by default that of {MODEL}")
    path = parser.parse_args().path
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    weights = linear_weights(Path(path).expanduser())
    if not weights:
        parser.error(f"{path} holds no matrices")
    print(f"{len(weights)} matrices, {sum(weight.size for weight in weights):,} weights\n")
    print("| Format | Settings | Bits per weight | Error | Worst matrix |\n|---|---|--:|--:|--:|")
    for format, settings in SCHEMES:
        spelled = ", ".join(f"`{name}={value}`" for name, value in settings.items())
        try:
            bits, error, worst = measure(weights, format, settings)
        except ValueError as refusal:  # GGUF's types need whole blocks
            print(f"| `{format}` | {refusal} | | | |")
        else:
            print(f"| `{format}` | {spelled} | {bits:.2f} | {error:.2%} | {worst:.2%} |", flush=True)


if __name__ == "__main__":
    main()

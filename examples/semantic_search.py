"""Semantic search with all-MiniLM-L6-v2: encode a padded batch, pool it, and rank by cosine, all on the device.

    python examples/semantic_search.py [QUERY ...] [--documents FILE] [--model NAME_OR_FOLDER] [--dtype float32]

It needs the `examples` extra. A model that is no folder is downloaded from Hugging Face.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import numbakern as nk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS, BATCH = 256, 256
DOCUMENTS = [
    "The cheetah is the fastest animal on land.",
    "Knead the dough for ten minutes, let it rise for an hour, and bake it in a hot oven until the crust is brown.",
    "Graphics processors multiply matrices with thousands of threads.",
    "The central bank raised interest rates to slow inflation.",
    "Tides are caused by the pull of the moon and the sun on the oceans.",
    "She plays the violin.",
]
QUERIES = ["How do I make bread?", "Why does the sea rise and fall twice a day?"]


class Encoder:
    """A BERT encoder with mean pooling. `config` and the names of `weights` are those of transformers' `BertModel`."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any], dtype: Any) -> None:
        def module(*names: str) -> list[nk.Array]:
            """A weight and a bias. Several modules are stacked, so that they take one product."""
            parts = ([nk.asarray(weights[f"{name}.{part}"], dtype) for name in names] for part in ("weight", "bias"))
            return [nk.concatenate(arrays) for arrays in parts]

        if config["model_type"] != "bert" or config["hidden_act"] != "gelu":
            raise ValueError(
                f"the model is {config['model_type']} with {config['hidden_act']}; expected bert with gelu"
            )
        self.heads, self.eps = config["num_attention_heads"], config["layer_norm_eps"]
        words, positions, kinds = (
            nk.asarray(weights[f"embeddings.{name}_embeddings.weight"], dtype)
            for name in ("word", "position", "token_type")
        )
        self.words, self.positions = words, positions + kinds[0]
        self.first_norm = module("embeddings.LayerNorm")
        self.layers = [
            {
                "qkv": module(*(f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))),
                "merge": module(f"{layer}.attention.output.dense"),
                "middle_norm": module(f"{layer}.attention.output.LayerNorm"),
                "up": module(f"{layer}.intermediate.dense"),
                "down": module(f"{layer}.output.dense"),
                "last_norm": module(f"{layer}.output.LayerNorm"),
            }
            for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"]))
        ]
        self.places = nk.asarray(np.arange(len(positions)))

    def __call__(self, tokens: nk.Array, lengths: nk.Array) -> nk.Array:
        """Unit vectors in float32, (B, width), of `tokens`, (B, S). Row b is padding from `lengths[b]` on."""
        batch, longest = tokens.shape
        x = nk.layer_norm(self.words[tokens], *self.first_norm, eps=self.eps, residual=self.positions[:longest])
        attended = nk.empty(x.shape, x.dtype)
        by_heads = attended.reshape(batch, longest, self.heads, -1).swapaxes(1, 2)
        for layer in self.layers:
            q, k, v = nk.linear(x, *layer["qkv"]).reshape(batch, longest, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
            nk.scaled_dot_product_attention(q, k, v, kv_lengths=lengths, out=by_heads)
            x = nk.layer_norm(nk.linear(attended, *layer["merge"], residual=x), *layer["middle_norm"], eps=self.eps)
            hidden = nk.linear(x, *layer["up"], activation="gelu")
            x = nk.layer_norm(nk.linear(hidden, *layer["down"], residual=x), *layer["last_norm"], eps=self.eps)
        # The mean of the real tokens has the direction of their sum, which is a product with ones and zeros.
        real = (self.places[:longest] < lengths[:, None, None]).astype(x.dtype)
        return nk.normalize(nk.matmul(real, x, out_dtype=np.float32)[:, 0])


def find(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))


def load(folder: Path, dtype: Any) -> tuple[Encoder, Any]:
    """The encoder, on the device, and its tokenizer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()  # to the longest of each batch
    config = json.loads((folder / "config.json").read_text())
    return Encoder(config, load_file(folder / "model.safetensors"), dtype), tokenizer


def embed(encoder: Encoder, tokenizer: Any, texts: Sequence[str]) -> nk.Array:
    batches = []
    for start in range(0, len(texts), BATCH):
        encoded = tokenizer.encode_batch(list(texts[start : start + BATCH]))
        tokens, lengths = [text.ids for text in encoded], [sum(text.attention_mask) for text in encoded]
        batches.append(encoder(nk.asarray(tokens), nk.asarray(lengths)))
    return nk.concatenate(batches)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--documents", type=Path, help="a file with one on each line")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--top", type=int, default=3, help="results for each query")
    arguments = parser.parse_args(argv)
    documents = arguments.documents.expanduser().read_text().splitlines() if arguments.documents else DOCUMENTS
    if not documents:
        parser.error(f"{arguments.documents} is empty; expected a document on each line")

    encoder, tokenizer = load(find(arguments.model), arguments.dtype)
    queries, corpus = (embed(encoder, tokenizer, texts) for texts in (arguments.queries, documents))
    # The dot product of unit vectors is their cosine.
    scores, indices = map(nk.asnumpy, nk.nearest(queries, corpus, min(arguments.top, len(documents)), metric="dot"))
    for row, query in enumerate(arguments.queries):
        print(query)
        for score, index in zip(scores[row], indices[row], strict=True):
            print(f"  {score:5.2f}  {documents[index]}")


if __name__ == "__main__":
    main()

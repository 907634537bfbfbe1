"""Greedy text generation with SmolLM2-135M-Instruct: a KV cache, and one CUDA graph for each new token.

    python examples/text_generation.py [PROMPT] [--model NAME_OR_FOLDER] [--dtype float32] [--quantize int8]

It needs the `examples` extra. A model that is no folder is downloaded from Hugging Face.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import numbakern as nk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France, and which river runs through it?"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Decoder:
    """A Llama for one sequence of up to `room` tokens. The names are those of transformers' `LlamaForCausalLM`.

    `prefill(tokens)` starts a sequence, and `step()` continues it with `token`. Each leaves the next token's
    `logits`, and the likeliest `token`, on the device. `quantize` is a format for the layers' matrices.
    """

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, Any], dtype: Any, room: int, quantize: str | None = None
    ) -> None:
        def weight(name: str) -> nk.Array:
            return nk.asarray(weights[f"{name}.weight"], dtype)

        def matrix(*names: str) -> Any:
            """Several are stacked, so that they take one product."""
            stacked = nk.concatenate([weight(f"{name}_proj") for name in names])
            return nk.quantize(stacked, quantize) if quantize else stacked

        if config["model_type"] != "llama" or any(map(config.get, ("rope_scaling", "attention_bias", "mlp_bias"))):
            raise ValueError(f"the model is {config['model_type']}; expected llama, with no biases or rope scaling")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.eps, self.end, self.room = config["rms_norm_eps"], config["eos_token_id"], room
        self.words, self.last_norm = weight("model.embed_tokens"), weight("model.norm")
        self.head = self.words if config["tie_word_embeddings"] else weight("lm_head")
        depth = config["hidden_size"] // self.heads
        self.layers = [
            {
                "first_norm": weight(f"{layer}.input_layernorm"),
                "qkv": matrix(*(f"{layer}.self_attn.{name}" for name in "qkv")),
                "cache": tuple(nk.zeros((2, 1, self.kv_heads, room, depth), dtype=dtype)),
                "merge": matrix(f"{layer}.self_attn.o"),
                "second_norm": weight(f"{layer}.post_attention_layernorm"),
                "up": matrix(f"{layer}.mlp.gate", f"{layer}.mlp.up"),
                "down": matrix(f"{layer}.mlp.down"),
            }
            for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]
        angles = np.outer(np.arange(room), config["rope_theta"] ** (-np.arange(0, depth, 2) / depth))
        self.rotation = nk.asarray(np.cos(angles), np.float32), nk.asarray(np.sin(angles), np.float32)

        # All that changes between steps lies in arrays that the graph uses in place, so a replay copies nothing.
        self.length, self.token = nk.zeros(1, dtype=np.int64), nk.zeros(1, dtype=np.int64)
        self.logits = nk.empty((1, len(self.head)), dtype=np.float32)
        self.step = nk.capture(lambda: self._extend(self.token, self.length))

    def prefill(self, tokens: Sequence[int]) -> None:
        self.length[...] = 0
        self._extend(nk.asarray(tokens), nk.asarray(np.arange(len(tokens))))

    def _extend(self, tokens: nk.Array, positions: nk.Array) -> None:
        count, turned = len(tokens), self.heads + self.kv_heads
        x, length = self.words[tokens], self.length + count
        for layer in self.layers:
            qkv = nk.linear(nk.rms_norm(x, layer["first_norm"], eps=self.eps), layer["qkv"])
            qkv = qkv.reshape(1, count, turned + self.kv_heads, -1).swapaxes(1, 2)
            qk = nk.rope(qkv[:, :turned], *self.rotation, positions=positions)
            nk.append_kv(*layer["cache"], qk[:, self.heads :], qkv[:, turned:], self.length)
            y = nk.scaled_dot_product_attention(qk[:, : self.heads], *layer["cache"], causal=True, kv_lengths=length)
            x = nk.linear(y.swapaxes(1, 2).reshape(x.shape), layer["merge"], residual=x)
            hidden = nk.silu_and_mul(nk.linear(nk.rms_norm(x, layer["second_norm"], eps=self.eps), layer["up"]))
            x = nk.linear(hidden, layer["down"], residual=x)
        nk.linear(nk.rms_norm(x[-1:], self.last_norm, eps=self.eps), self.head, out_dtype=np.float32, out=self.logits)
        nk.argmax(self.logits, axis=-1, out=self.token)
        self.length += count

    def generate(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        """Up to `most` new tokens, of which the last may be the one that ends the text."""
        if not 0 < len(prompt) <= self.room - most:
            raise ValueError(f"prompt has {len(prompt)} tokens; expected 1 to {self.room - most}, to leave room")
        for index in range(most):
            self.step() if index else self.prefill(prompt)
            yield (token := int(self.token))
            if token == self.end:
                return


def find(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))


def load(folder: Path, dtype: Any, room: int, quantize: str | None = None) -> Decoder:
    config = json.loads((folder / "config.json").read_text())
    return Decoder(config, load_file(folder / "model.safetensors"), dtype, room, quantize)


def main(argv: Sequence[str] | None = None) -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--quantize", metavar="FORMAT", help="a format for the weights, such as int8 or int4")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    arguments = parser.parse_args(argv)

    folder = find(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(arguments.prompt)).ids
    decoder = load(folder, arguments.dtype, len(prompt) + arguments.tokens, arguments.quantize)
    print(tokenizer.decode(list(decoder.generate(prompt, arguments.tokens))))


if __name__ == "__main__":
    main()

"""Text from a Llama or a Qwen, dense or quantized: a KV cache, and one CUDA graph for each new token.

    python examples/text_generation.py [PROMPT] [--model NAME_FOLDER_OR_GGUF] [--temperature 0.7] [--quantize int8]

It needs the `examples` extra. A model that is no file or folder is downloaded from Hugging Face.
"""

import argparse
import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France, and which river runs through it?"
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

GGUF_NAMES = {
    r"^blk\.": "model.layers.",
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output\.": "lm_head.",
    r"attn_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"attn_([qk]_norm)": r"self_attn.\1",
    r"attn_([qkvo])(utput)?\.": r"self_attn.\1_proj.",
    r"ffn_(gate|up|down)": r"mlp.\1_proj",
}
GGUF_SETTINGS = {
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


class Decoder:
    """A model for one sequence of up to `room` tokens. The names are those of transformers' `LlamaForCausalLM`.

    `prefill(tokens)` starts a sequence, and `step()` continues it with `token`. Each leaves the next token's `logits`,
    and the chosen `token`, on the device. `quantize` is a format for the layers' dense matrices. `sampling` has the
    keywords of `nk.sample`; without it the likeliest token is chosen.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Any],
        dtype: Any,
        room: int,
        quantize: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        def weight(name: str, kind: str = "weight") -> Any:
            found = weights.get(f"{name}.{kind}")
            return None if found is None else nk.asarray(found, None if isinstance(found, nk.QuantizedArray) else dtype)

        def products(*names: str) -> list[tuple[Any, Any]]:
            """Weights with their biases. Neighbours of one format are stacked, so that they take one product."""
            found: list[tuple[Any, Any]] = []
            for name in names:
                matrix, bias = weight(f"{name}_proj"), weight(f"{name}_proj", "bias")
                with contextlib.suppress(IndexError, TypeError, ValueError):
                    matrix = nk.concatenate([found[-1][0], matrix])
                    earlier = found.pop()[1]
                    bias = None if bias is None else nk.concatenate([earlier, bias])
                found.append((matrix, bias))
            return [(nk.quantize(w, quantize) if quantize and isinstance(w, nk.Array) else w, b) for w, b in found]

        slides = config.get("use_sliding_window", True) and (config.get("sliding_window") or room) < room
        if config["model_type"] not in MODEL_TYPES or slides:
            raise ValueError(f"the model is {config['model_type']}; expected one of {MODEL_TYPES}, with no window")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.eps, self.ends, self.room = config["rms_norm_eps"], np.ravel(config["eos_token_id"]), room
        self.dtype, self.interleaved = dtype, config.get("rope_interleaved", False)
        self.words, self.last_norm = weight("model.embed_tokens"), weight("model.norm")
        self.head = weight("lm_head") if "lm_head.weight" in weights else self.words
        head_dim = len(weights["model.layers.0.self_attn.q_proj.weight"]) // self.heads
        self.layers = [
            {
                "first_norm": weight(f"{layer}.input_layernorm"),
                "qkv": products(*(f"{layer}.self_attn.{name}" for name in "qkv")),
                "qk_norms": [weight(f"{layer}.self_attn.{name}_norm") for name in "qk"],
                "cache": tuple(nk.zeros((2, 1, self.kv_heads, room, head_dim), dtype=dtype)),
                "merge": products(f"{layer}.self_attn.o")[0],
                "second_norm": weight(f"{layer}.post_attention_layernorm"),
                "gate_up": products(f"{layer}.mlp.gate", f"{layer}.mlp.up"),
                "down": products(f"{layer}.mlp.down")[0],
            }
            for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]
        angles = np.outer(np.arange(room), frequencies(config, head_dim) / weights.get("rope_freqs.weight", 1))
        self.cos, self.sin = nk.asarray(np.cos(angles), np.float32), nk.asarray(np.sin(angles), np.float32)
        self.sampling, self.rng = sampling, nk.random.default_rng(seed)

        # All that changes between steps lies in arrays that the graph uses in place, so a replay copies nothing.
        self.length, self.token = nk.zeros(1, dtype=np.int64), nk.zeros(1, dtype=np.int64)
        self.logits = nk.empty((1, len(self.head)), dtype=np.float32)
        self.step = nk.capture(lambda: self._extend(self.token))

    def prefill(self, tokens: Sequence[int]) -> None:
        self.length[...] = 0
        self._extend(nk.asarray(tokens))

    def hidden_states(self, tokens: nk.Array) -> nk.Array:
        """Run the layers on further tokens, which join the cache."""
        x, length = self.words[tokens], self.length + len(tokens)
        x = nk.dequantize(x, self.dtype) if isinstance(x, nk.QuantizedArray) else x
        for layer in self.layers:
            x = nk.linear(self._attend(x, layer, length), *layer["merge"], residual=x)
            if len(layer["gate_up"]) == 1:
                gated = {"eps": self.eps, "activation": "silu", "gated": True}
                hidden = nk.rms_norm_linear(x, layer["second_norm"], *layer["gate_up"][0], **gated)
            else:
                hidden = nk.silu_and_mul(self._project(x, layer["second_norm"], layer["gate_up"]))
            x = nk.linear(hidden, *layer["down"], residual=x)
        self.length[...] = length
        return x

    def _extend(self, tokens: nk.Array) -> None:
        last = self.hidden_states(tokens)[-1:]
        nk.rms_norm_linear(last, self.last_norm, self.head, eps=self.eps, out_dtype=np.float32, out=self.logits)
        if self.sampling:
            nk.sample(self.logits, self.rng.random(1), **self.sampling, out=self.token)
        else:
            nk.argmax(self.logits, axis=-1, out=self.token)

    def _project(self, x: nk.Array, norm: nk.Array, products: list[tuple[Any, Any]]) -> nk.Array:
        """The products' results, side by side."""
        y, start = nk.empty((len(x), sum(len(matrix) for matrix, _ in products)), x.dtype), 0
        for matrix, bias in products:
            nk.rms_norm_linear(x, norm, matrix, bias, eps=self.eps, out=y[:, start : start + len(matrix)])
            start += len(matrix)
        return y

    def _attend(self, x: nk.Array, layer: dict[str, Any], length: nk.Array) -> nk.Array:
        qkv = self._project(x, layer["first_norm"], layer["qkv"]).reshape(1, len(x), self.heads + 2 * self.kv_heads, -1)
        q, k, v = np.split(qkv.swapaxes(1, 2), [self.heads, self.heads + self.kv_heads], 1)
        if layer["qk_norms"][0] is not None:
            q, k = (nk.rms_norm(each, norm, eps=self.eps) for each, norm in zip((q, k), layer["qk_norms"], strict=True))
        rope = {"cos": self.cos, "sin": self.sin, "interleaved": self.interleaved}
        q = nk.append_kv(*layer["cache"], k, v, self.length, q=q, **rope)
        y = nk.scaled_dot_product_attention(q, *layer["cache"], causal=True, kv_lengths=length)
        return y.swapaxes(1, 2).reshape(len(x), -1)

    def generate(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        """Up to `most` new tokens, of which the last may be one that ends the text."""
        if not 0 < len(prompt) <= self.room - most:
            raise ValueError(f"prompt has {len(prompt)} tokens; expected 1 to {self.room - most}, to leave room")
        for index in range(most):
            self.step() if index else self.prefill(prompt)
            yield (token := int(self.token))
            if token in self.ends:
                return


def frequencies(config: Mapping[str, Any], head_dim: int) -> Any:
    """Llama 3 slows the waves that are long beside the context that it was first trained on."""
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    plain, kind = (
        rope.get("rope_theta", 1e4) ** (-np.arange(0, head_dim, 2) / head_dim),
        rope.get("rope_type", rope.get("type")),
    )
    if kind in (None, "default", "none"):
        return plain
    if kind != "llama3":
        raise ValueError(f"the model's rope scaling is {kind}; expected none, or llama3")
    turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
    return plain * np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))


def find(model: str) -> Path:
    if (path := Path(model).expanduser()).exists() or path.suffix == ".gguf":
        return path
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "chat_template.jinja", "model*.safetensors"]))


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the weights, by transformers' names. A GGUF file's config has its metadata too."""
    if path.is_dir():
        return nk.load_checkpoint(path)[::-1]
    tensors, metadata = nk.load_gguf(path)
    kind = metadata["general.architecture"]
    config = {ours: metadata[key] for ours, theirs in GGUF_SETTINGS.items() if (key := f"{kind}.{theirs}") in metadata}
    ends = [metadata[key] for key in metadata if re.fullmatch(r"tokenizer.ggml.eo[st]_token_id", key)]
    config |= {"model_type": kind, "eos_token_id": ends, "rope_type": metadata.get(f"{kind}.rope.scaling.type")}
    config["rope_interleaved"] = kind == "llama"  # llama.cpp's converter reorders the rows of q and k for that
    for pattern, replacement in GGUF_NAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return config | metadata, tensors


def load(path: Path, dtype: Any, room: int, quantize: str | None = None) -> Decoder:
    return Decoder(*read(path), dtype, room, quantize)


def tokenizer_in(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, and its chat template with the special tokens that that names."""
    from tokenizers import Tokenizer

    settings, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    chat = json.loads(settings.read_bytes()) if settings.is_file() else {}
    chat |= {
        name: token["content"] for name, token in chat.items() if name.endswith("_token") and isinstance(token, dict)
    }
    if template.is_file():
        chat["chat_template"] = template.read_text("utf-8")
    return Tokenizer.from_file(str(folder / "tokenizer.json")), chat


def tokenizer_of_gguf(metadata: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same from a file's metadata, for the byte-level vocabularies of SmolLM, Llama 3 and Qwen."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    given = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}
    tokens, digits = given["tokens"], {"llama-bpe": 3, "qwen2": 1, "smollm": 0}.get(given.get("pre"))
    if digits is None:
        raise ValueError(
            f"the file's tokenizer is {given['model']}, {given.get('pre')}; expected --tokenizer to name it"
        )
    merges = [tuple(pair.split(" ")) for pair in given["merges"]]
    tokenizer = Tokenizer(models.BPE(dict(map(reversed, enumerate(tokens))), merges, ignore_merges=digits == 3))
    words = pre_tokenizers.Split(Regex(WORDS % digits), "isolated") if digits else pre_tokenizers.Digits(True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=not digits)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token, kind in zip(tokens, given["token_type"], strict=True) if kind == 3])
    tokenizer.add_tokens([token for token, kind in zip(tokens, given["token_type"], strict=True) if kind == 4])
    return tokenizer, given | {f"{end}_token": tokens[given.get(f"{end}_token_id", 0)] for end in ("bos", "eos")}


def encode(tokenizer: Any, chat: Mapping[str, Any], prompt: str) -> list[int]:
    """A model with no chat template continues the prompt as it is."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if not isinstance(chat.get("chat_template"), str):
        start = chat["bos_token"] if chat.get("add_bos_token") else ""
        return tokenizer.encode(start + prompt, add_special_tokens=not start).ids
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(chat["chat_template"])
    text = template.render(chat, messages=[{"role": "user", "content": prompt}], add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False).ids


def main(argv: Sequence[str] | None = None) -> None:
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a GGUF file, a folder, or a name on Hugging Face")
    parser.add_argument("--tokenizer", help="a folder with a tokenizer.json, in place of the model's own")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--quantize", metavar="FORMAT", help="a format for dense weights, such as int8 or int4")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=40)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int)
    given = parser.parse_args(argv)

    try:
        path = find(given.model)
        config, weights = read(path)
        folder = Path(given.tokenizer).expanduser() if given.tokenizer else path
        tokenizer, chat = tokenizer_in(folder) if given.tokenizer or path.is_dir() else tokenizer_of_gguf(config)
        prompt = encode(tokenizer, chat, given.prompt)
        sampling = given.temperature and {"temperature": given.temperature, "top_k": given.top_k, "top_p": given.top_p}
        decoder = Decoder(
            config, weights, given.dtype, len(prompt) + given.tokens, given.quantize, sampling, given.seed
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    text, times = DecodeStream(skip_special_tokens=True), []
    for token in decoder.generate(prompt, given.tokens):
        print(text.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 2:  # the first two take the prompt, and the capture
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()

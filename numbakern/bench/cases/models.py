"""The examples' two models, whole, beside transformers. The weights are seeded, so nothing is downloaded.

The time is a user's, by the wall clock, so on both sides it takes in the host's work between kernels.
"""

import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases.quantized_layers import seeded
from numbakern.bench.peers import to_torch

Config = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]

MINILM: Config = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "hidden_size": 384,
    "intermediate_size": 1536,
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 6,
    "type_vocab_size": 2,
    "vocab_size": 30522,
}
SMOLLM: Config = {
    "model_type": "llama",
    "eos_token_id": 2,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "max_position_embeddings": 8192,
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}

LLAMA_8B: Config = {
    **SMOLLM,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}

_EXAMPLES = Path(nk.__file__).parents[1] / "examples"
_CONTEXT, _STEPS = 128, 16
_TOLERANCES = {"float16": 1e-3, "bfloat16": 1e-1}
"""A few times the distance between the two sides, each of which rounds in every layer."""


def bert_shapes(config: Config) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    modules: Shapes = {"embeddings.LayerNorm": (width,)}
    for index in range(config["num_hidden_layers"]):
        layer: Shapes = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
        layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
        layer |= {"intermediate.dense": (inner, width), "output.dense": (width, inner), "output.LayerNorm": (width,)}
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    shapes: Shapes = {f"embeddings.{name}_embeddings.weight": (config[rows], width) for name, rows in tables.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def llama_shapes(config: Config) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    narrow = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: Shapes = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{name}_proj": (narrow if name in "kv" else width, width) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes: Shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def seeded_weights(shapes: Shapes, normal: Callable[..., Any], dtype: Any) -> dict[str, Any]:
    """`normal(shape, dtype, mean=, std=)` draws them. A norm's scales lie about 1, and the rest about 0."""
    return {
        name: normal(shape, dtype, mean=float(len(shape) == 1 and name.endswith("weight")), std=0.04)
        for name, shape in shapes.items()
    }


def in_transformers(torch: Any, transformers: Any, config: Config, weights: Mapping[str, Any]) -> Any:
    """The model with these tensors as its weights, in eager mode with its default attention."""
    first = next(iter(weights.values()))
    settings = transformers.AutoConfig.for_model(**config)
    with torch.device(first.device):
        if config["model_type"] == "bert":
            model = transformers.AutoModel.from_config(settings, dtype=first.dtype, add_pooling_layer=False)
        else:
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype=first.dtype)
            weights = {"lm_head.weight": weights["model.embed_tokens.weight"], **weights}
    model.load_state_dict(weights)
    return model.eval()


def embed_in_transformers(torch: Any, model: Any, tokens: Any, mask: Any) -> Any:
    """With the pooling that the model's card gives."""
    with torch.inference_mode():
        hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        real = mask[..., None].float()
        return torch.nn.functional.normalize((hidden * real).sum(1) / real.sum(1))


def decode_in_transformers(torch: Any, model: Any, prompt: Any, token: Any) -> Callable[[], Any]:
    """A bare loop over the model, which does less than `generate`. It returns the logits of its first step."""
    with torch.inference_mode():
        cache = model(prompt[None], use_cache=True).past_key_values

    def decode() -> Any:
        last, logits = token[None], []
        with torch.inference_mode():
            for _ in range(_STEPS):
                logits.append(model(last, past_key_values=cache).logits[:, -1])
                last = logits[-1].argmax(-1, keepdim=True)
                last.item()
            cache.crop(-_STEPS)
        return logits[0]

    return decode


def _example(state: State, name: str, model: str) -> Any:
    path = _EXAMPLES / f"{name}.py"
    if not path.is_file():
        state.skip("it needs the examples, which only a clone has")
    return runpy.run_path(str(path))[model]


def _add_peer(state: State, config: Config, weights: Any, make: Callable[..., Any], tolerance: float | None) -> None:
    def peer(torch: Any, transformers: Any) -> Any:
        tensors = {name: to_torch(weight) for name, weight in weights.items()}
        return make(torch, in_transformers(torch, transformers, config, tensors))

    state.peer("transformers", peer, needs=("torch", "transformers"), tolerance=tolerance)


@benchmark(axes={"shape": ["256x128"]}, target=Target("MiniLM encoding", floor=1.3, goal=2.5), tunable=False)
def minilm(state: State) -> None:
    """Sequences by tokens, in float16. None is padded, since we would skip those keys."""
    batch, length = state.extents()
    weights = seeded_weights(bert_shapes(MINILM), state.normal, np.float16)
    encoder = _example(state, "semantic_search", "Encoder")(MINILM, weights, np.float16)
    tokens = state.uniform((batch, length), np.int64, 0, MINILM["vocab_size"])
    lengths = nk.asarray(np.full(batch, length))

    def make(torch: Any, model: Any) -> Callable[[], Any]:
        ids = to_torch(tokens)
        mask = torch.ones_like(ids)
        return lambda: embed_in_transformers(torch, model, ids, mask)

    _add_peer(state, MINILM, weights, make, _TOLERANCES["float16"])
    state.check(lambda vectors: (vectors[-2:], encoder(tokens[-2:], lengths[-2:])), _TOLERANCES["float16"])
    state.elements = batch * length
    state.exec(lambda launch: encoder(tokens, lengths), mode="wall")


@benchmark(axes={"weights": ["bfloat16", "int4"]}, tunable=False)
def smollm(state: State) -> None:
    """16 greedy tokens of one sequence, after 128, each read on the host. The peer's weights are always bfloat16."""
    quantize = None if state["weights"] == "bfloat16" else state["weights"]
    if not quantize:
        state.target = Target("SmolLM2-135M decoding", floor=4, goal=15)
    weights = seeded_weights(llama_shapes(SMOLLM), state.normal, nk.bfloat16)
    decoder = _example(state, "text_generation", "Decoder")(SMOLLM, weights, nk.bfloat16, 2 * _CONTEXT, quantize)
    tokens = state.uniform(_CONTEXT + 1, np.int64, 0, SMOLLM["vocab_size"])
    decoder.prefill(tokens)
    in_one_pass = decoder.logits.copy()

    def decode(launch: Any) -> nk.Array:
        decoder.length[...], decoder.token[...] = _CONTEXT, tokens[-1:]
        for index in range(_STEPS):
            decoder.step()
            if index == 0:
                first = decoder.logits.copy()
            int(decoder.token)
        return first

    def make(torch: Any, model: Any) -> Callable[[], Any]:
        return decode_in_transformers(torch, model, to_torch(tokens[:-1]), to_torch(tokens[-1:]))

    _add_peer(state, SMOLLM, weights, make, None if quantize else _TOLERANCES["bfloat16"])
    state.check(lambda logits: (logits, in_one_pass), _TOLERANCES["bfloat16"])
    state.elements = _STEPS
    state.exec(decode, mode="wall")


def _q4_k_m(name: str) -> str:
    """llama.cpp keeps q6_k for the head, and for the values and the down projection of half the layers."""
    layers, index = LLAMA_8B["num_hidden_layers"], int(name.split(".")[2]) if ".layers." in name else -1
    more_bits = not layers // 8 <= index < 7 * layers // 8 or (index - layers // 8) % 3 == 2
    return "q6_k" if "lm_head" in name or (more_bits and ("v_proj" in name or "down_proj" in name)) else "q4_k"


@benchmark(axes={"weights": ["int4", "Q4_K_M"]}, tunable=False)
def llama_8b(state: State) -> None:
    """One captured step of one sequence, with 1024 keys. The bytes are those of the weights and the cache."""
    keys, int4 = 1024, state["weights"] == "int4"
    state.target = Target("An 8B decoder", floor=0.58 if int4 else 0.5, goal=0.78)
    shapes = llama_shapes(LLAMA_8B)
    shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    weights = {
        name: seeded(state, "int4/128" if int4 else _q4_k_m(name), shape)
        if len(shape) == 2
        else state.normal(shape, nk.bfloat16, mean=1, std=0.04)
        for name, shape in shapes.items()
    }
    decoder = _example(state, "text_generation", "Decoder")(LLAMA_8B, weights, nk.bfloat16, keys)
    tokens = state.uniform(keys, np.int64, 0, LLAMA_8B["vocab_size"])
    decoder.prefill(tokens)
    in_one_pass = decoder.logits.copy()

    def step(launch: Any) -> nk.Array:
        decoder.length[...], decoder.token[...] = keys - 1, tokens[-1:]
        decoder.step()
        return decoder.logits

    del weights["model.embed_tokens.weight"]
    state.bytes = sum(x.nbytes for x in (*weights.values(), *(x for layer in decoder.layers for x in layer["cache"])))
    state.elements = 1
    state.copy_peer()
    state.check(lambda logits: (logits, in_one_pass), _TOLERANCES["bfloat16"])
    state.exec(step)

"""The text example on quantized files of SmolLM2's real weights, and beside llama.cpp where that is on the PATH."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import numbakern as nk
from examples import text_generation
from numbakern.bench.cases import models
from tests.checkpoints import writers
from tests.models.test_real_weights import RECORDED, folder_of
from tests.support.checks import assert_close

pytestmark = pytest.mark.targets("numpy")
CONTEXT = 256


def write_gguf(folder, path, format=None):
    """As llama.cpp's converter does, in float16 or in a format that `quantize` makes."""
    config, weights = text_generation.read(folder)
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 99)
    lengths = {"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size"}
    lengths |= {"context_length": "max_position_embeddings"}
    for key, name in ({theirs: ours for ours, theirs in text_generation.GGUF_SETTINGS.items()} | lengths).items():
        (writer.add_float32 if key.endswith(("epsilon", "base")) else writer.add_uint32)(f"llama.{key}", config[name])
    words = json.loads((folder / "tokenizer.json").read_bytes())
    special = {token["content"] for token in words["added_tokens"]}
    tokens = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    for name, x in weights.items():
        if "q_proj" in name or "k_proj" in name:
            x = x.reshape(-1, 2, 32, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        data, kind = x.astype(np.float16 if x.ndim == 2 else np.float32), None
        if format and x.ndim == 2:
            data, kind = nk.quantize(x, format).to_gguf(), gguf.GGMLQuantizationType[format.upper()]
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_command_streams_from_a_gguf_file(backend, tmp_path, capsys):
    path = write_gguf(folder_of(text_generation, "SMOLLM_FOLDER"), tmp_path / "model.gguf", "q8_0")
    text_generation.main(["--model", str(path), "--dtype", "float32", "--tokens", "6"])
    printed = capsys.readouterr()
    assert printed.out == "The capital of France is Paris\n" and re.search(r"[\d.]+ tokens a second\n", printed.err)
    tokenizer, chat = text_generation.tokenizer_of_gguf(nk.load_gguf(path)[1])
    assert text_generation.encode(tokenizer, chat, text_generation.PROMPT) == RECORDED["prompt"].tolist()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_gptq_folder_samples_what_transformers_predicts(backend, tmp_path, rng, kind):
    """Each layer has its own activation order, so that q, k and v, and gate and up, cannot be stacked."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 99, "head_dim": 32}
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
    rope = {"rope_parameters": rope | {"original_max_position_embeddings": 32}} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, **rope, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    weights = models.seeded_weights(
        shapes, lambda shape, dtype, mean, std: rng.normal(mean, 5 * std, shape).astype(dtype), "f4"
    )
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        *layer, weights[name] = writers.integers(rng, *stored.pop(name).shape, 4, 64, shuffled=True)
        stored |= {name.removesuffix("weight") + part: x for part, x in writers.gptq(*layer, 4).items()}
    model.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    writers.save(tmp_path / "model.safetensors", stored)
    settings = {"quantization_config": {"quant_method": "gptq"}, "eos_token_id": -1}
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | settings))

    def sampled(seed):
        decoder = text_generation.Decoder(
            *text_generation.read(tmp_path), "float32", 20, None, {"temperature": 2}, seed
        )
        return list(decoder.generate([5, 7, 11], 9)), nk.asnumpy(decoder.logits)[0]

    tokens, logits = sampled(0)
    assert sampled(0)[0] == tokens != sampled(1)[0]
    with torch.inference_mode():
        assert_close(logits, model(torch.tensor([[5, 7, 11, *tokens[:-1]]])).logits[0, -1].numpy(), 2e-5)


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="it needs llama.cpp")
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS", "Q8_0"])
def test_the_perplexity_is_that_of_llama_cpp(backend, tmp_path, mix):
    """llama.cpp scores the second half of a context."""
    dense, path = write_gguf(folder_of(text_generation, "SMOLLM_FOLDER"), tmp_path / "f16.gguf"), tmp_path / "q.gguf"
    text = " ".join((Path(nk.__file__).parents[1] / "LICENSE").read_text().split())
    (tmp_path / "text").write_text(text)
    subprocess.run(["llama-quantize", dense, path, mix], check=True, capture_output=True)
    command = [
        "llama-perplexity",
        "-m",
        path,
        "-f",
        tmp_path / "text",
        "-c",
        str(CONTEXT),
        "-b",
        str(CONTEXT),
        "--chunks",
        "1",
    ]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    theirs = float(re.search(r"PPL = ([\d.]+)", printed)[1])

    config, weights = text_generation.read(path)
    tokens = np.array(text_generation.tokenizer_of_gguf(config)[0].encode(text).ids[:CONTEXT])
    decoder = text_generation.Decoder(config, weights, "float32", CONTEXT)
    x = decoder.hidden_states(nk.asarray(tokens))[CONTEXT // 2 : -1]
    logs = nk.asnumpy(nk.log_softmax(nk.rms_norm_linear(x, decoder.last_norm, decoder.head, eps=decoder.eps)))
    ours = np.exp(-logs[np.arange(len(logs)), tokens[CONTEXT // 2 + 1 :]].mean())
    print(f"{mix}: perplexity {ours:.3f}, and {theirs:.3f} in llama.cpp")
    assert abs(ours / theirs - 1) < 2e-3

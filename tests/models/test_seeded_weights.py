"""The examples' models with seeded weights, which need no download."""

import itertools

import numpy as np
import pytest

import numbakern as nk
from examples.semantic_search import Encoder
from examples.text_generation import Decoder
from numbakern.bench.cases import models
from numbakern.bench.inputs import random_array
from numbakern.bench.peers import to_torch
from tests.support.checks import assert_close

SMALL = {"num_hidden_layers": 2, "vocab_size": 96, "intermediate_size": 128}
SMALL_BERT = models.MINILM | SMALL | {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 32}
SMALL_LLAMA = models.SMOLLM | SMALL | {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}


def seeded(shapes, dtype):
    seeds = itertools.count()
    return models.seeded_weights(
        shapes,
        lambda shape, dtype, mean, std: random_array(shape, np.dtype(dtype), False, std, mean, next(seeds)),
        dtype,
    )


def llama(config, dtype, room, quantize=None):
    """Its weights are bfloat16 values in any dtype, and no token ends its text."""
    weights = seeded(models.llama_shapes(config), nk.bfloat16)
    return Decoder(config | {"eos_token_id": -1}, weights, dtype, room, quantize), weights


def generated(decoder, prompt, count):
    """The tokens, and the logits that each was chosen from."""
    steps = [(token, nk.asnumpy(decoder.logits)[0].copy()) for token in decoder.generate(prompt, count)]
    return [token for token, _ in steps], np.stack([logits for _, logits in steps])


@pytest.mark.targets("numpy")
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_steps_agree_with_one_pass_and_a_decoder_can_start_again(backend, quantize):
    decoder, _ = llama(SMALL_LLAMA, np.float32, 20, quantize)
    tokens, logits = generated(decoder, [5, 7, 11], 9)
    decoder.prefill([5, 7, 11, *tokens[:-1]])
    assert_close(decoder.logits[0], logits[-1], 4e-6)
    assert generated(decoder, [5, 7, 11], 9)[0] == tokens
    with pytest.raises(ValueError, match="prompt has 12 tokens; expected 1 to 11"):
        next(decoder.generate([1] * 12, 9))


@pytest.mark.targets("numpy")
def test_padding_changes_no_embedding(backend, rng):
    encoder = Encoder(SMALL_BERT, seeded(models.bert_shapes(SMALL_BERT), np.float32), np.float32)
    tokens, lengths = nk.asarray(rng.integers(96, size=(3, 20))), [20, 1, 13]
    together = encoder(tokens, nk.asarray(lengths))
    for row, length in enumerate(lengths):
        assert_close(together[row], encoder(tokens[row : row + 1, :length], nk.asarray([length]))[0], 2e-6)


@pytest.mark.exhaustive
@pytest.mark.targets("sm_90", gpu=False)
def test_the_kernels_run_both_models(backend, rng):
    tokens, lengths = rng.integers(96, size=(2, 20)), [20, 13]

    def results():
        encoder = Encoder(SMALL_BERT, seeded(models.bert_shapes(SMALL_BERT), np.float16), np.float16)
        decoder, _ = llama(SMALL_LLAMA, nk.bfloat16, 32)
        decoder.prefill(tokens[0])
        decoder.token[...] = 3
        decoder.step()
        return nk.asnumpy(encoder(nk.asarray(tokens), nk.asarray(lengths))), nk.asnumpy(decoder.logits)

    with nk.options(backend="numpy"):
        wanted = results()
    for got, want, tolerance in zip(results(), wanted, (1e-3, 2e-2), strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"), [("float32", None, 2e-5), ("bfloat16", None, 6e-2), ("bfloat16", "int4", 6e-2)]
)
def test_smollm_matches_transformers(rng, dtype, quantize, tolerance):
    """The whole architecture, with its captured step. transformers reads the finished text at once, in float32."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    decoder, weights = llama(models.SMOLLM, dtype, 100, quantize)
    prompt = rng.integers(models.SMOLLM["vocab_size"], size=45).tolist()
    tokens, logits = generated(decoder, prompt, 32)

    for name in weights:
        if quantize and "_proj" in name:
            weights[name] = nk.dequantize(nk.quantize(weights[name], quantize))
    tensors = {name: to_torch(weight).float() for name, weight in weights.items()}
    model = models.in_transformers(torch, transformers, models.SMOLLM, tensors)
    with torch.inference_mode():
        want = (
            model(torch.tensor([prompt + tokens[:-1]], device=model.device)).logits[0, len(prompt) - 1 :].cpu().numpy()
        )
    assert_close(logits, want, tolerance)
    assert dtype != "float32" or tokens == want.argmax(-1).tolist()

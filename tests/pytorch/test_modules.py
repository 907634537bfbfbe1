"""`Linear`, and our attention inside transformers' models."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch

import numbakern as nk
import numbakern.torch as nkt
from tests.checkpoints import writers
from tests.gemm.quantized.samples import quantized, values

pytestmark = pytest.mark.targets("numpy")


def test_a_dense_layer_stands_in_for_pytorchs(device):
    theirs, ours = torch.nn.Linear(16, 5, device=device), nkt.Linear(16, 5, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 16, device=device)
    for layer in (ours, theirs):
        layer(x).square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    assert nkt.Linear.from_weight(theirs.weight, theirs.bias).weight is theirs.weight


@pytest.mark.parametrize("format", ["q4_k", "nvfp4", "fp8_e4m3", "activation order"])
def test_a_quantized_layer_survives_casts_and_state_dicts(device, rng, format):
    if format == "activation order":
        q = nk.QuantizedArray.from_gptq(**writers.gptq(*writers.integers(rng, 8, 256, 4, 64, shuffled=True)[:4], 4))
    else:
        q = quantized(rng, (8, 256), format, (4, 128) if format == "fp8_e4m3" else None)
    bias, x = np.arange(8, dtype=np.float32), torch.randn(3, 256, device=device)
    model = torch.nn.Sequential(nkt.Linear.from_weight(q, bias)).bfloat16().to(device, torch.float32)
    want = (x.double() @ torch.from_numpy(values(q)).T.to(device) + torch.from_numpy(bias).to(device)).float()

    fresh, file = torch.nn.Sequential(nkt.Linear(256, 8, device=device)), io.BytesIO()
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    torch.save(model, file)
    whole = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, fresh, whole, copy.deepcopy(model), torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(each(x), want, rtol=1e-4, atol=1e-4)


def test_a_state_that_does_not_fit_leaves_the_layer_as_it_was(device):
    layer, state = nkt.Linear(64, 8, device=device), nkt.Linear(64, 4, device=device).quantize_("int4").state_dict()
    with pytest.raises(ValueError, match="weight_codes is missing or does not fit"):
        layer.load_state_dict(state)
    assert layer.weight.shape == (8, 64) and layer.quantized is None


def test_quantized_rows_are_taken_but_not_joined(device):
    q = nkt.quantize(torch.randn(6, 64, device=device), "int4")
    assert torch.equal(nkt.take(q, torch.tensor([4, 1], device=device), 0), nkt.dequantize(q)[[4, 1]])
    with pytest.raises(TypeError, match="concatenate was given a QuantizedTensor"):
        nkt.concatenate([q, q])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5}),
        pytest.param("gpt_oss", {"sliding_window": 6, "num_local_experts": 4}, marks=pytest.mark.exhaustive),
    ],
)
def test_transformers_gives_the_same_tokens(device, kind, settings, padding, cache):
    transformers = pytest.importorskip("transformers")
    nkt.register_with_transformers()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **settings, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    tokens, mask = torch.randint(3, 99, (2, 9), device=device), torch.ones(2, 9, dtype=torch.long, device=device)
    mask[1, :padding] = 0

    def generated(implementation):
        model.set_attn_implementation(implementation)
        how = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
        return model.generate(tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **how)

    ours, theirs = generated("numbakern"), generated("eager")
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)

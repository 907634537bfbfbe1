"""`load_checkpoint`, `from_gptq` and `from_awq`."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization import repacking
from tests.checkpoints import writers
from tests.support.checks import assert_close, random, wide

pytestmark = pytest.mark.targets("numpy", gpu=False)
E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def loaded(tmp_path, tensors, settings, name="mlp.weight"):
    found, config = nk.load_checkpoint(writers.folder(tmp_path, tensors, settings))
    assert list(found) == [name] and config["quantization_config"] == settings
    return found[name]


def assert_holds(q, want):
    np.testing.assert_array_equal(nk.dequantize(q), want, strict=True)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("shuffled", "symmetric"), [(False, False), (True, False), (False, True)])
def test_gptq(backend, tmp_path, rng, bits, format, shuffled, symmetric):
    *layer, want = writers.integers(rng, 64, 320, bits, 128, shuffled=shuffled, symmetric=symmetric)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 128, "checkpoint_format": format}
    q = loaded(tmp_path, writers.gptq(*layer, bits, format == "gptq"), settings)
    assert_holds(q, want)
    assert (q.column_order is not None, q.symmetric) == (shuffled, symmetric and bits >= 4)


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2]], ids=["F", "strided"])
def test_words_of_any_strides_in_several_pieces(backend, rng, monkeypatch, bits, layout):
    monkeypatch.setattr(repacking, "_PIECE_BYTES", 1)
    *layer, want = writers.integers(rng, 160, 96, bits, 32, shuffled=bits == 3)
    packed = writers.gptq(*layer, bits)
    assert_holds(nk.QuantizedArray.from_gptq(**packed | {"qweight": layout(packed["qweight"])}, bits=bits), want)


def test_a_zero_point_of_0_borrows_in_the_first_format(backend, rng):
    codes, zeros, scales, groups, _ = writers.integers(rng, 8, 64, 4, 32)
    zeros[::3] = 0
    packed = writers.gptq(codes, zeros, scales, groups, 4, less_one=False)
    packed["qzeros"] = packed["qzeros"] - 0x11111111
    assert_holds(nk.QuantizedArray.from_gptq(**packed), writers.values(codes, zeros, scales, groups))


def test_scales_that_float16_lacks_are_kept(backend, rng):
    codes, zeros, scales, groups, _ = writers.integers(rng, 8, 64, 4, 32)
    scales = (scales.astype(np.float32) * 1e-6).astype(nk.bfloat16)
    q = nk.QuantizedArray.from_gptq(**writers.gptq(codes, zeros, scales, groups, 4))
    assert q.format == "uint4"
    assert_holds(q, writers.values(codes, zeros, scales, groups))


def test_a_group_that_the_shapes_leave_in_doubt(backend, rng):
    *layer, want = writers.integers(rng, 8, 192, 4, 128)
    packed = writers.gptq(*layer, 4) | {"g_idx": None}
    with pytest.raises(ValueError, match=r"expected a group_size that is one of \[96, 128\]"):
        nk.QuantizedArray.from_gptq(**packed)
    assert_holds(nk.QuantizedArray.from_gptq(**packed, group_size=128), want)


@pytest.mark.targets("numpy", "sm_90")
def test_activation_order_in_every_op(backend, tmp_path, rng):
    *layer, want = writers.integers(rng, 40, 256, 4, 128, shuffled=True)
    q, x = nk.QuantizedArray.from_gptq(**writers.gptq(*layer, 4)), random(rng, (3, 256), np.float32)
    nk.save_quantized(tmp_path / "q", {"q": q})
    q = nk.asarray(pickle.loads(pickle.dumps(nk.load_quantized(tmp_path / "q")["q"])))
    np.testing.assert_array_equal(nk.asnumpy(nk.take(q, [5, 2], 0)), want[[5, 2]])
    assert_close(nk.linear(x, nk.concatenate([q[:7], q[7:]])), wide(x) @ want.T, 1e-6)
    assert_close(nk.vjp(nk.linear, x, q)[1](x[:, :40])["x"], wide(x[:, :40]) @ want, 1e-6)
    if backend == "numpy":
        assert_close(nk.rms_norm_linear(x, x[0], q), wide(nk.rms_norm(x, x[0])) @ want.T, 1e-6)
        assert_close(nk.linear(q, x), want @ wide(x).T, 1e-6)
        assert nk.asnumpy(nk.nearest(want[[9, 4]], q).indices).tolist() == [[9], [4]]
        with pytest.raises(ValueError, match="expected a last axis of 256"):
            nk.linear(np.ones(300), q)
        with pytest.raises(ValueError, match="weight has a column_order"):
            nk.grouped_linear(x, q[None], np.array([0, 3]))


@pytest.mark.parametrize("config_file", [None, "quant_config.json"])
def test_awq(backend, tmp_path, rng, config_file):
    codes, zeros, scales, _, want = writers.integers(rng, 72, 192, 4, 64)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    writers.folder(tmp_path, writers.awq(codes, zeros, scales), None if config_file else settings)
    if config_file:
        (tmp_path / config_file).write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')
    assert_holds(nk.load_checkpoint(tmp_path)[0]["mlp.weight"], want)


def compressed(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("bits", "group", "shuffled", "symmetric"),
    [(4, 128, False, True), (4, 32, True, False), (8, 300, False, True), (8, 128, False, False), (3, 128, True, False)],
)
def test_packed_integers_of_compressed_tensors(backend, tmp_path, rng, bits, group, shuffled, symmetric):
    codes, zeros, scales, groups, want = writers.integers(
        rng, 20, 300, bits, group, shuffled=shuffled, symmetric=symmetric
    )
    tensors = {
        "weight_packed": writers.bit_stream(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array([20, 300]),
    }
    tensors |= {} if symmetric else {"weight_zero_point": writers.bit_stream(zeros.T, bits).T}
    tensors |= {"weight_g_idx": groups} if shuffled else {}
    settings = compressed("pack-quantized", num_bits=bits, group_size=group if group < 300 else None)
    assert_holds(loaded(tmp_path, tensors, settings), want)


def test_int8_with_zero_points(backend, tmp_path, rng):
    codes, zeros, scales, _, want = writers.integers(rng, 20, 50, 8, 50)
    signed = {"weight": (codes - 128).astype(np.int8), "weight_zero_point": (zeros - 128).astype(np.int8)}
    assert_holds(loaded(tmp_path, signed | {"weight_scale": scales}, compressed("int-quantized", num_bits=8)), want)


@pytest.mark.parametrize(
    ("settings", "name", "block", "group_size"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (128, 128), (128, 128)),
        ({"quant_method": "fp8"}, "weight_scale", (192, 300), "tensor"),
        (compressed("float-quantized", num_bits=8), "weight_scale", (1, 300), "row"),
        (compressed("float-quantized", block_structure=[128, 128]), "weight_scale", (128, 128), (128, 128)),
    ],
)
def test_fp8(backend, tmp_path, rng, settings, name, block, group_size):
    codes = (100 * rng.standard_normal((192, 300))).clip(-448, 448).astype(E4M3)
    scales = rng.uniform(0.001, 0.01, (-(-192 // block[0]), -(-300 // block[1]))).astype(np.float32)
    q = loaded(tmp_path, {"weight": codes, name: scales}, settings)
    assert q.group_size == group_size
    assert_holds(q, codes.astype(np.float32) * np.kron(scales, np.ones(block, np.float32))[:192, :300])


def fp4(rng, *shape):
    codes = rng.integers(16, size=shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8), E2M1[codes]


def test_the_mxfp4_experts_of_gpt_oss(backend, tmp_path, rng):
    (blocks, levels), scales = fp4(rng, 3, 10, 2, 32), rng.integers(120, 130, (3, 10, 2), np.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    q = loaded(tmp_path, tensors, {"quant_method": "mxfp4"}, "mlp.down_proj.weight")
    assert_holds(q, np.ldexp(levels, scales[..., None].astype(int) - 127).reshape(3, 10, 64))


def test_nvfp4(backend, tmp_path, rng):
    (codes, levels), scales = fp4(rng, 10, 64), rng.uniform(1, 448, (10, 4)).astype(E4M3)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": np.float32([3000])}
    q = loaded(tmp_path, tensors, compressed("nvfp4-pack-quantized", num_bits=4, group_size=16))
    np.testing.assert_allclose(nk.dequantize(q), levels * wide(scales).repeat(16, 1) / 3000, 3e-7)


@pytest.fixture
def sharded(tmp_path, rng):
    """One layer's tensors lie in both shards."""
    *layer, want = writers.integers(rng, 8, 64, 4, 32)
    tensors = {f"mlp.{name}": x for name, x in writers.gptq(*layer, 4).items()} | {
        "norm.weight": np.ones(3, nk.bfloat16)
    }
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        writers.save(tmp_path / file, {name: x for name, x in tensors.items() if files[name] == file})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.dumps({"quantization_config": {"quant_method": "gptq", "bits": 4}})
    (tmp_path / "config.json").write_text(config, "utf-8-sig")
    return want


@pytest.mark.parametrize("indexed", [True, False])
def test_shards(backend, tmp_path, sharded, indexed):
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    tensors, _ = nk.load_checkpoint(tmp_path)
    for file in tmp_path.glob("*-00001-*"):
        file.write_bytes(b"")  # nothing that was loaded still lies in the file
    assert_holds(tensors["mlp.weight"], sharded)
    assert tensors["norm.weight"].dtype == nk.bfloat16 and tensors["norm.weight"].tolist() == [1, 1, 1]
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"its shard model-00002-of-00002\.safetensors is missing"):
        nk.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model-00002-of-00002.safetensors", lambda data: data[:-1], "00002.safetensors is cut off"),
        ("model-00002-of-00002.safetensors", lambda data: b"", "00002.safetensors cannot be loaded"),
        ("model-00001-of-00002.safetensors", lambda data: b"version https://git-lfs", "not a safetensors file"),
        ("config.json", lambda data: data[:-1], "config.json cannot be loaded: it is not JSON"),
        ("config.json", lambda data: data.replace(b"gptq", b"aqlm"), "config.json .* quant_method is 'aqlm'"),
        ("config.json", lambda data: data.replace(b'"bits": 4', b'"format": "marlin"'), "format is 'marlin'"),
        ("config.json", lambda data: b"{}", "mlp.qweight is part of a quantized layer"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model', b'"../model'), "files in its folder"),
        ("model.safetensors.index.json", lambda data: data.replace(b"norm.", b"gone."), "it lacks gone.weight"),
    ],
)
def test_what_cannot_be_loaded(backend, tmp_path, sharded, file, change, message):
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        nk.load_checkpoint(tmp_path)


def test_a_layer_whose_shapes_disagree(backend, tmp_path, rng):
    packed = writers.gptq(*writers.integers(rng, 8, 64, 4, 32)[:4], 4)
    with pytest.raises(
        ValueError, match=r"model.safetensors cannot be loaded: in mlp.weight, qweight has shape \(7, 8\)"
    ):
        loaded(tmp_path, packed | {"qweight": packed["qweight"][1:]}, {"quant_method": "gptq"})

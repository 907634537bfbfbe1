"""Layers packed as each tool's source packs them, a code at a time, with the values that they stand for."""

import json

import numpy as np

F16 = np.float16


def integers(rng, n, k, bits, group, *, shuffled=False, symmetric=False):
    """Codes (n, k), zero points and scales (n, groups), each column's group, and the values."""
    groups = np.arange(k) // group
    groups = rng.permutation(groups) if shuffled else groups
    codes, shape = rng.integers(2**bits, size=(n, k)), (n, groups.max() + 1)
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(1, 2**bits, size=shape)
    scales = rng.uniform(0.001, 0.01, shape).astype(F16)
    return codes, zeros, scales, groups.astype(np.int32), values(codes, zeros, scales, groups)


def values(codes, zeros, scales, groups):
    return (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups].astype(np.float32)


def bit_stream(codes, bits):
    """Each row as int32 words, low bits first."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, -1, bitorder="little")).view(np.int32)


def gptq(codes, zeros, scales, groups, bits, less_one=True):
    packed = {"qweight": bit_stream(codes, bits).T, "qzeros": bit_stream(zeros.T - less_one, bits), "scales": scales.T}
    return packed | {"g_idx": groups}


def awq(codes, zeros, scales):
    def words(x):
        return bit_stream(x.T.reshape(-1, len(x) // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, len(x)), 4)

    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}


def save(path, tensors):
    """safetensors' NumPy side knows no 8-bit floats, so the header is written here."""
    names = {"float8_e4m3fn": "F8_E4M3", "bfloat16": "BF16", "float8_e8m0fnu": "F8_E8M0"}
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, x in tensors.items():
        dtype = names.get(x.dtype.name, f"{x.dtype.kind.upper()}{8 * x.itemsize}")
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [len(data), len(data) + x.nbytes]}
        data += x.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def folder(path, tensors, settings, layer="mlp."):
    save(path / "model.safetensors", {layer + name: x for name, x in tensors.items()})
    (path / "config.json").write_text(json.dumps({"quantization_config": settings} if settings else {}))
    return path

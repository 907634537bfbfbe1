"""`save_quantized` and `load_quantized`."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import assert_same_bits, assert_same_values, on_host, random_bits

VERSION_1 = Path(__file__).with_name("version_1.safetensors")
"""It stands for the files that users hold, so it is never written again. Beside it are its arrays' values."""


@pytest.fixture
def path(tmp_path, rng):
    path = tmp_path / "weights.safetensors"
    nk.save_quantized(path, {"w": random_bits(rng, "int4", (4, 70))})
    return path


def rewrite(path, change):
    """`change(tensors, metadata, description)` edits the file's contents."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors, original = safetensors.numpy.load(path.read_bytes()), metadata["numbakern.arrays"]
    descriptions = json.loads(original)
    change(tensors, metadata, descriptions["w"])
    if metadata.get("numbakern.arrays") == original:
        metadata["numbakern.arrays"] = json.dumps(descriptions)
    path.write_bytes(safetensors.numpy.save(tensors, metadata or None))


def test_a_changed_bit_of_the_data_is_found(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 4
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"weights\.safetensors cannot be loaded: its data is damaged"):
        nk.load_quantized(path)


def test_version_1_still_loads():
    arrays, values = nk.load_quantized(VERSION_1), np.load(VERSION_1.with_suffix(".npz"))
    assert list(arrays) == list(values)
    assert len({q.format for q in arrays.values()}) == 16
    for name, q in arrays.items():
        assert_same_values(on_host(nk.dequantize, q), values[name])


@pytest.mark.targets("numpy", "sm_90")
def test_round_trip(backend, tmp_path, rng):
    arrays = {f"layer.{format}": random_bits(rng, format, (2, 3, 256)) for format in FORMATS}
    arrays["on the device"] = nk.asarray(random_bits(rng, "fp8_e4m3", (5, 9), (2, 4)))
    arrays["one matrix"] = random_bits(rng, "nvfp4", (3, 20))
    arrays["symmetric"] = on_host(nk.quantize, rng.standard_normal(33), "int4", symmetric=True, group_size="row")
    arrays["empty"] = on_host(nk.quantize, np.zeros((0, 8)), "ternary")
    codes = np.arange(12, dtype=np.int8).reshape(4, 3).T
    arrays["strided"] = nk.QuantizedArray("int8", (3, 4), codes, np.ones((3, 1), "f4"))
    nk.save_quantized(str(tmp_path / "all"), arrays)
    loaded = nk.load_quantized(tmp_path / "all")
    assert list(loaded) == list(arrays)
    for name, q in arrays.items():
        assert_same_bits(loaded[name], q)


def test_no_arrays(tmp_path):
    nk.save_quantized(tmp_path / "none", {})
    assert nk.load_quantized(tmp_path / "none") == {}


def test_arrays_outlive_their_file(path):
    q = nk.load_quantized(path)["w"]
    codes = q.codes.copy()
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(q.codes, codes)


def test_a_failed_save_keeps_the_old_file(path, rng, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        nk.save_quantized(path, {"other": random_bits(rng, "int8", (2, 2))})
    with pytest.raises(TypeError, match=r"arrays\['w'\] is ndarray"):
        nk.save_quantized(path, {"w": np.ones(3)})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_every_cut_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            nk.load_quantized(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, metadata, w: metadata.clear(), "save_quantized did not write it"),
        (lambda tensors, metadata, w: metadata.update({"numbakern.version": "3"}), "'3'.*newer numbakern"),
        (lambda tensors, metadata, w: metadata.update({"numbakern.version": "one"}), "version is 'one'"),
        (lambda tensors, metadata, w: metadata.update({"numbakern.arrays": "[" * 10**5}), "JSON object"),
        (lambda tensors, metadata, w: w.update(format="int3"), "format is 'int3'"),
        (lambda tensors, metadata, w: w.update(shape=[10**6, 10**6]), "w.codes.*shape"),
        (lambda tensors, metadata, w: w.update(shape=[4, -70]), "negative"),
        (lambda tensors, metadata, w: w.update(shape="4x70"), "list of integers"),
        (lambda tensors, metadata, w: w.update(group_size=16), "w.scales.*shape"),
        (lambda tensors, metadata, w: w.update(group_size=0), "group_size is 0"),
        (lambda tensors, metadata, w: w.update(symmetric=True), "w.zeros.*part of no array"),
        (lambda tensors, metadata, w: w.pop("shape"), "expected its format, shape"),
        (lambda tensors, metadata, w: tensors.pop("w.zeros"), "w.zeros.*missing"),
        (lambda tensors, metadata, w: tensors.update({"w.scales": np.ones((4, 3))}), "w.scales.*F64"),
    ],
)
def test_an_inconsistent_file_names_its_fault(path, change, cause):
    rewrite(path, change)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"weights.safetensors.*{cause}"):
            nk.load_quantized(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_header_longer_than_the_file(path):
    path.write_bytes((2**60).to_bytes(8, "little") + path.read_bytes()[8:])
    with pytest.raises(ValueError, match="damaged"):
        nk.load_quantized(path)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        nk.load_quantized(tmp_path / "absent")
    with pytest.raises(TypeError, match="path is dict"):
        nk.save_quantized({}, tmp_path / "swapped")

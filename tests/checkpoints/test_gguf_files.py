"""`load_gguf`, on files that the `gguf` package writes."""

import io
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.gguf_blocks import LAYOUTS

pytestmark = pytest.mark.targets("numpy", gpu=False)
Type = gguf.GGMLQuantizationType


def write(path, tensors, **settings):
    writer = gguf.GGUFWriter(path, "llama", **settings)
    writer.add_block_count(2)
    writer.add_token_list(["a", "ü"])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(rng, kind, rows=(2, 3)):
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return rng.integers(
        100 if kind == Type.MXFP4 else 256, size=(*rows, 512 // elements * nbytes), dtype=np.uint8
    ), kind


def test_every_type_has_the_values_that_gguf_gives(backend, tmp_path, rng):
    rare = Type.IQ3_S, Type.TQ2_0
    tensors = {kind.name: random_blocks(rng, kind) for kind in (*(Type[name.upper()] for name in LAYOUTS), *rare)}
    dense = {"BF16": (np.ones((2, 5), nk.bfloat16).view(np.uint8), Type.BF16), "F16": (np.ones(3, np.float16), None)}
    with pytest.warns(UserWarning, match="has tensors of IQ3_S, TQ2_0, which") as warned, np.errstate(all="ignore"):
        found, metadata = nk.load_gguf(write(tmp_path / "model.gguf", tensors | dense))
    assert len(warned) == 1
    assert metadata == {"general.architecture": "llama", "llama.block_count": 2, "tokenizer.ggml.tokens": ["a", "ü"]}
    assert (found["BF16"].dtype, found["BF16"].shape, found["F16"].tolist()) == (nk.bfloat16, (2, 5), [1, 1, 1])
    for name, (data, kind) in tensors.items():
        with np.errstate(all="ignore"):
            got, want = found[name] if kind in rare else nk.dequantize(found[name]), gguf.dequantize(data, kind)
        np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


def test_a_split_file(backend, tmp_path, rng):
    write(tmp_path / "model.gguf", {f"t{i}": random_blocks(rng, Type.Q4_K) for i in range(5)}, split_max_tensors=2)
    tensors, metadata = nk.load_gguf(tmp_path / "model-00002-of-00003.gguf")
    assert list(tensors) == [f"t{i}" for i in range(5)] and metadata["llama.block_count"] == 2
    (tmp_path / "model-00003-of-00003.gguf").rename(tmp_path / "renamed.gguf")
    with pytest.raises(ValueError, match=r"00001-of-00003\.gguf cannot be loaded: its part model-00003-.* is missing"):
        nk.load_gguf(tmp_path / "model-00001-of-00003.gguf")
    with pytest.raises(ValueError, match="it is one of 3 parts"):
        nk.load_gguf(tmp_path / "renamed.gguf")


def test_a_file_that_is_cut_off_or_damaged_anywhere(backend, tmp_path, rng):
    """A damaged byte may leave a valid file. Otherwise the error names the file, and comes with little memory."""
    path = write(tmp_path / "model.gguf", {"w": random_blocks(rng, Type.Q8_0, (1,))})
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    tracemalloc.start()
    for end in (*range(header), len(whole) - 40):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"model\.gguf cannot be loaded"):
            nk.load_gguf(path)
        path.write_bytes(whole[:end] + b"\xfe" + whole[end + 1 :])
        try:
            nk.load_gguf(path)
        except ValueError as error:
            assert "model.gguf cannot be loaded" in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_other_files(backend, tmp_path):
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    with pytest.raises(ValueError, match="does not start with GGUF"):
        nk.load_gguf(tmp_path / "page.gguf")
    with pytest.raises(ValueError, match="big-endian"):
        nk.load_gguf(write(tmp_path / "big.gguf", {}, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(FileNotFoundError):
        nk.load_gguf(tmp_path / "none.gguf")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(backend, tmp_path, rng, monkeypatch, terminal):
    path, screen = write(tmp_path / "model.gguf", {"w": random_blocks(rng, Type.Q8_0)}), io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    nk.load_gguf(path)
    assert ("model.gguf" in screen.getvalue()) == terminal

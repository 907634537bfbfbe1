"""GGUF's types against the `gguf` package, through a file that it wrote."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.gguf_blocks import LAYOUTS
from numbakern.quantization.scheme import scheme_for
from tests.quantization.samples import GGUF, assert_same_values, awkward

gguf = pytest.importorskip("gguf")
pytestmark = [pytest.mark.targets("numpy", "sm_90"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SHAPE = (3, 7, 512)


def kind_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    """For each type a tensor of random blocks, since the package cannot quantize to the K-quants."""
    path, rng = tmp_path_factory.mktemp("gguf") / "model.gguf", np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "test")
    for format in LAYOUTS:
        blocks = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(SHAPE, kind_of(format)), np.uint8)
        if format in ("mxfp4", "nvfp4"):  # no quantizer writes a scale with a sign, or NaN's code
            scales = blocks.reshape(-1, 17)[:, :1] if format == "mxfp4" else blocks.reshape(-1, 36)[:, :4]
            scales %= 255 if format == "mxfp4" else 127
        writer.add_tensor(format, blocks, raw_dtype=kind_of(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("format", LAYOUTS)
def test_we_read_its_values(backend, tensors, format):
    tensor = tensors[format]
    q = nk.QuantizedArray.from_gguf(tensor.data, tensor.tensor_type.name.lower(), tensor.shape[::-1])
    assert_same_values(nk.dequantize(q), gguf.dequantize(tensor.data, tensor.tensor_type))
    np.testing.assert_array_equal(nk.asarray(q).to_gguf(), np.asarray(tensor.data), strict=True)


@pytest.mark.parametrize("format", [format for format in GGUF if FORMATS[format].rule])
def test_we_write_its_bytes(backend, rng, format):
    # It leaves undefined what is not finite, and scales with no inverse. Its minimum of 0 and -0 depends on the CPU.
    x = np.delete(awkward(rng, (64, 576), np.float32), [5, 6, 9, 11, 12, 13], axis=0)
    x[20:40] = x[20:40].astype(nk.bfloat16)
    x[40] = np.tile([127, *(np.arange(31) - 15.5)], 18)
    np.testing.assert_array_equal(nk.quantize(x, format).to_gguf(), gguf.quantize(x, kind_of(format)), strict=True)


@pytest.mark.parametrize(
    ("held", "shape"),
    [((64, 144), (256, 64)), ((64, 144), (32, 512)), ((64, 144), (16384,)), ((4, 16, 144), (16, 4, 256))],
)
def test_a_shape_must_have_the_rows_of_the_bytes(held, shape):
    with pytest.raises(ValueError, match=r"data has shape .* NumPy's order"):
        nk.QuantizedArray.from_gguf(np.zeros(held, np.uint8), "q4_0", shape)


@pytest.mark.parametrize("held", [(9216,), (64, 144), (4, 16, 144), (4, 16, 8, 18)])
def test_bytes_may_be_flat_or_in_rows_or_in_blocks(rng, held):
    data = rng.integers(0, 256, held, np.uint8)
    assert nk.QuantizedArray.from_gguf(data, "q4_0", (4, 16, 256)).to_gguf().tobytes() == data.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_the_constructor_refuses_a_transposed_shape(format):
    group_size = FORMATS[format].group_size
    specs = scheme_for(FORMATS[format], (256, 512), group_size).specs
    parts = [spec and np.zeros(spec.shape, spec.dtype) for spec in specs]
    assert nk.QuantizedArray(format, (256, 512), *parts, group_size).shape == (256, 512)
    with pytest.raises(ValueError, match="codes has shape"):
        nk.QuantizedArray(format, (512, 256), *parts, group_size)


@pytest.mark.parametrize("format", LAYOUTS)
def test_a_tensor_of_many_pieces(rng, format):
    data = rng.integers(0, 64, gguf.quant_shape_to_byte_shape((1203, 4096), kind_of(format)), np.uint8)
    q = nk.QuantizedArray.from_gguf(data, format, (1203, 4096))
    np.testing.assert_array_equal(q.to_gguf(), data)


def test_nvfp4_scales_have_no_sign_and_no_nan(backend, rng):
    data = rng.integers(0, 256, (1, 36), np.uint8)
    data[0, :4] = 0x7F, 0xB8, 0x80, 0x01
    q = nk.QuantizedArray.from_gguf(data, "nvfp4", (1, 64))
    assert_same_values(nk.dequantize(q), gguf.dequantize(data, kind_of("nvfp4")))


@pytest.mark.parametrize(
    ("format", "columns", "group_size", "cause"),
    [("nvfp4", 64, None, "global_scale"), ("mxfp4", 64, 16, "groups of 32"), ("mxfp4", 48, None, "multiple of 32")],
)
def test_what_gguf_cannot_hold(format, columns, group_size, cause):
    with nk.options(backend="numpy"), pytest.raises(ValueError, match=cause):
        nk.quantize(np.ones((2, columns), np.float32), format, group_size=group_size).to_gguf()

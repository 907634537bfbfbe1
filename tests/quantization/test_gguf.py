"""GGUF's types against the `gguf` package, through a file that it wrote."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import FORMATS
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
    for format in GGUF:
        blocks = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(SHAPE, kind_of(format)), np.uint8)
        writer.add_tensor(format, blocks, raw_dtype=kind_of(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("format", GGUF)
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
    group_size = None if FORMATS[format].gguf else nk.quantize(np.ones((256, 512), np.float32), format).group_size
    specs = scheme_for(FORMATS[format], (256, 512), group_size).specs
    parts = [spec and np.zeros(spec.shape, spec.dtype) for spec in specs]
    assert nk.QuantizedArray(format, (256, 512), *parts, group_size).shape == (256, 512)
    with pytest.raises(ValueError, match="codes has shape"):
        nk.QuantizedArray(format, (512, 256), *parts, group_size)

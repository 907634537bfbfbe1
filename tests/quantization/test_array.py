"""`QuantizedArray`, and the rules that every op keeps."""

import copy
import pickle

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import GGUF, WRITTEN, assert_same_bits, assert_same_values, on_host, random_bits

everywhere = pytest.mark.targets("numpy", "sm_90")
X = np.ones((4, 64), np.float32)


@everywhere
def test_results_are_where_the_arguments_are(backend, rng):
    x = rng.standard_normal((5, 64), np.float32)
    host, resident = nk.quantize(x, "int4"), nk.quantize(nk.asarray(x), "int4")
    assert type(host.codes) is type(nk.dequantize(host)) is type(resident.to_host().zeros) is np.ndarray
    assert type(resident.codes) is type(nk.dequantize(resident)) is type(nk.asarray(host).zeros) is nk.Array
    assert nk.asarray(resident) is resident
    assert resident.nbytes == host.nbytes == 5 * (32 + 2 * 3)
    assert_same_bits(resident, host)


@everywhere
@pytest.mark.parametrize("format", FORMATS)
def test_pickling(backend, rng, format):
    host = random_bits(rng, format, (2, 256))
    for q in (host, nk.asarray(host)):
        again = pickle.loads(pickle.dumps(q))
        assert type(again.codes) is type(q.codes)
        assert_same_bits(again, host)
    assert b"quantization" not in pickle.dumps(host)
    assert not np.shares_memory(copy.deepcopy(host).codes, host.codes)


@everywhere
def test_any_layout(backend, rng):
    x = rng.standard_normal((6, 128), np.float32)
    layouts = [x.T.copy().T, x[::-1], x[:, ::-2], x[:, 1:65], x.astype(">f4"), x.astype("f8")]
    for layout in [*layouts, np.broadcast_to(x[0], (2, 3, 128))]:
        want = on_host(nk.quantize, np.array(layout, np.float32, order="C"), "int4")
        assert_same_bits(nk.quantize(layout, "int4"), want)
    assert_same_bits(nk.quantize(nk.asarray(x)[1::2, 1:65], "int4"), on_host(nk.quantize, x[1::2, 1:65], "int4"))


@everywhere
def test_parts_from_elsewhere(backend, rng):
    whole = nk.asarray(on_host(nk.quantize, rng.standard_normal((6, 128)), "int4"))
    q = nk.QuantizedArray("int4", (3, 64), whole.codes[::2, 32:], whole.scales[::2, 2:], whole.zeros[::2, 2:])
    assert_same_values(nk.dequantize(q), nk.asnumpy(nk.dequantize(whole))[::2, 64:])


@everywhere
def test_out(backend, rng):
    x = rng.standard_normal((5, 64), np.float32)
    for out in (nk.quantize(-x, "int4"), nk.asarray(nk.quantize(-x, "int4"))):
        assert nk.quantize(x, "int4", out=out) is out
        assert_same_bits(out, on_host(nk.quantize, x, "int4"))
    values = np.empty((64, 5), np.float32).T
    assert nk.dequantize(out, out=values) is values
    assert_same_values(values, on_host(nk.dequantize, out.to_host()))


@everywhere
@pytest.mark.parametrize("format", WRITTEN)
@pytest.mark.parametrize("shape", [(0,), (0, 32), (3, 0), (0, 2, 32)])
def test_empty_arrays(backend, format, shape):
    q = nk.quantize(np.zeros(shape), format)
    assert_same_bits(q, on_host(nk.quantize, np.zeros(shape), format))
    assert nk.dequantize(q).shape == shape
    if format in GGUF:
        assert_same_bits(nk.QuantizedArray.from_gguf(q.to_gguf(), format, shape), q)


@everywhere
def test_gguf_blocks_from_anywhere(backend, rng):
    blocks = rng.integers(0, 256, (2, 144), np.uint8)
    for data in (blocks.tobytes(), memoryview(blocks), blocks.ravel(), nk.asarray(blocks)):
        q = nk.QuantizedArray.from_gguf(data, "q4_k", (2, 256))
        assert isinstance(q.codes, nk.Array) == isinstance(data, nk.Array)
        np.testing.assert_array_equal(q.to_gguf(), blocks)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nk.quantize(X, "int3"), ValueError, "format is 'int3'; expected one of int8"),
        (lambda: nk.quantize(X, np.int8), TypeError, "format is"),
        (lambda: nk.quantize(X, "q4_k"), ValueError, "can only be read"),
        (lambda: nk.quantize(X.astype(int), "int8"), TypeError, "x has dtype int64"),
        (lambda: nk.quantize(1.0, "int8"), ValueError, r"x has shape \(\)"),
        (lambda: nk.quantize(X[:, :40], "q4_0"), ValueError, "multiple of 32"),
        (lambda: nk.quantize(X, "q8_0", group_size=64), ValueError, "group_size is 64; expected 32"),
        (lambda: nk.quantize(X, "int4", group_size=0), ValueError, "group_size is 0"),
        (lambda: nk.quantize(X, "int4", group_size=(1, 2, 3)), ValueError, "group_size is"),
        (lambda: nk.quantize(X, "int4", group_size="column"), ValueError, "group_size is 'column'"),
        (lambda: nk.quantize(X, "int4", group_size=32.0), TypeError, "group_size is 32.0"),
        (lambda: nk.quantize(X[0], "int8", group_size=(2, 2)), ValueError, "two axes"),
        (lambda: nk.quantize(X, "nvfp4", group_size="tensor"), ValueError, "global scale"),
        (lambda: nk.quantize(X, "int8", symmetric=False), ValueError, "symmetric is False"),
        (lambda: nk.quantize(X, "int4", symmetric="yes"), TypeError, "symmetric is 'yes'"),
        (lambda: nk.quantize(X, "int8", threshold=0.5), ValueError, "only ternary"),
        (lambda: nk.quantize(X, "ternary", threshold=np.nan), ValueError, "threshold is nan"),
        (lambda: nk.quantize(X, "int4", scale=1), ValueError, "only fp8"),
        (lambda: nk.quantize(X, "fp8_e4m3", scale=0), ValueError, "scale is 0"),
        (lambda: nk.quantize(X, "int8", out=X), TypeError, "out is ndarray"),
        (lambda: nk.quantize(X, "int8", out=nk.quantize(X, "int4")), ValueError, "out is int4"),
        (lambda: nk.dequantize(X), TypeError, "q is ndarray"),
        (lambda: nk.dequantize(nk.quantize(X, "int8"), np.int32), TypeError, "dtype"),
        (lambda: nk.asarray(nk.quantize(X, "int8"), np.float32), TypeError, "nk.dequantize"),
        (lambda: np.asarray(nk.quantize(X, "int8")), TypeError, "nk.dequantize"),
        (lambda: nk.matmul(X, nk.quantize(X.T, "int8")), TypeError, "QuantizedArray"),
        (lambda: nk.quantize(X, "int8").to_gguf(), ValueError, "one of GGUF's"),
        (lambda: nk.QuantizedArray.from_gguf(bytes(35), "q8_0", 32), ValueError, "35 bytes; expected 34"),
        (lambda: nk.QuantizedArray.from_gguf(X, "q8_0", 32), TypeError, "data has dtype float32"),
        (lambda: nk.QuantizedArray("int8", (4, 64), X, X[:, :1]), TypeError, "codes has dtype float32"),
        (lambda: nk.QuantizedArray("int8", (4, 64), X.astype("i1"), X), ValueError, r"scales has shape \(4, 64\)"),
        (lambda: nk.QuantizedArray("int8", (4, 64), X.astype("i1"), None), ValueError, "scales is missing"),
    ],
)
def test_errors(call, kind, message):
    with nk.options(backend="numpy"), pytest.raises(kind, match=message):
        call()

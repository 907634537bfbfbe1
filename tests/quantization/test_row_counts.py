"""`quantize(row_counts=)`: the rows past a count change nothing, and give zeros."""

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from tests.quantization.samples import WRITTEN, assert_same_bits, on_host

COUNTS = np.array([5, 0, 9, 1], np.int32)
IS_DATA = (np.arange(9) < COUNTS[:, None])[..., None]


def padded(rng, dtype=np.float32, columns=64):
    """Padding that would raise an error, or spoil a scale, if it were read."""
    padding = rng.choice([np.nan, np.inf, float(ml_dtypes.finfo(dtype).max)], (4, 9, columns))
    return np.where(IS_DATA, rng.standard_normal(padding.shape), padding).astype(dtype)


@pytest.mark.parametrize("format", [name for name in WRITTEN if name not in ("ternary", "binary")])
def test_padding_is_quantized_as_zeros_are(rng, format):
    x = padded(rng, np.float64)
    got = on_host(nk.quantize, x, format, row_counts=COUNTS)
    assert_same_bits(got, on_host(nk.quantize, np.where(IS_DATA, x, 0), format))
    assert not np.where(IS_DATA, 0, on_host(nk.dequantize, got)).any()


def test_a_mean_leaves_the_padding_out(rng):
    x = padded(rng)
    got = on_host(nk.quantize, x, "ternary", row_counts=COUNTS)
    assert got.scales.item() == on_host(nk.quantize, x[IS_DATA[..., 0]], "ternary").scales.item()
    for q in (got, on_host(nk.quantize, x, "binary", group_size="row", row_counts=COUNTS)):
        assert not np.where(IS_DATA, 0, on_host(nk.dequantize, q)).any()


@pytest.mark.parametrize(
    ("format", "dtype", "kernel", "settings"),
    [
        ("int4", nk.bfloat16, "local", {}),
        ("ternary", np.float32, "staged", {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("fp8_e4m3", nk.bfloat16, "local", {"group_size": (4, 32)}),
                ("fp8_e4m3", np.float16, "staged", {"scale": 0.01}),
                ("nvfp4", np.float64, "local", {}),
                ("int4", np.float32, "staged", {"group_size": 20}),
                ("ternary", np.float16, "local", {"group_size": (4, 32)}),
                ("ternary", np.float32, "local", {}),
                ("q4_1", np.float32, "local", {}),
            ]
        ),
    ],
)
def test_the_kernels_give_the_reference(backend, rng, format, dtype, kernel, settings):
    x = padded(rng, dtype)
    with nk.options(kernel=kernel):
        got = nk.quantize(nk.asarray(x), format, row_counts=nk.asarray(np.repeat(COUNTS, 2))[::2], **settings)
    assert_same_bits(got, on_host(nk.quantize, x, format, row_counts=COUNTS, **settings))


def test_a_graph_reads_the_counts_at_each_replay(backend, rng):
    x, counts = rng.standard_normal((4, 9, 64)).astype(nk.bfloat16), nk.asarray(COUNTS)
    resident = nk.asarray(x)
    out = nk.quantize(resident, "int4")
    graph = nk.capture(lambda: nk.quantize(resident, "int4", row_counts=counts, out=out))
    counts[...] = 9 - COUNTS
    graph()
    assert_same_bits(out, on_host(nk.quantize, x, "int4", row_counts=9 - COUNTS))


def test_padding_does_not_hide_that_the_data_are_too_small(backend):
    x = np.where(IS_DATA, 1e-9, np.ones(64)).astype(nk.bfloat16)
    for call in (nk.quantize, lambda *given, **more: on_host(nk.quantize, x, *given[1:], **more)):
        with pytest.raises(ValueError, match="too small"):
            call(nk.asarray(x), "int4", row_counts=COUNTS).to_host()


@pytest.mark.parametrize("columns", [64, 0])
@pytest.mark.parametrize("count", [-1, 10])
def test_a_count_out_of_range(backend, count, columns):
    x, counts = np.ones((2, 9, columns), nk.bfloat16), np.array([3, count], np.int32)
    message = f"quantize: row_counts holds {count}; expected values from 0 to 9"
    for given in (counts, nk.asarray(counts)):
        with pytest.raises(ValueError, match=message):
            nk.quantize(nk.asarray(x), "int4", row_counts=given)
            nk.synchronize()
    with pytest.raises(ValueError, match=message):
        on_host(nk.quantize, x, "int4", row_counts=counts)


def test_host_arrays_are_streamed_by_matrices(backend, rng):
    x, counts = np.tile(padded(rng, nk.bfloat16, 1024), (4, 1, 1)), np.tile(COUNTS, 4)
    with nk.options(memory_limit=x.nbytes):
        got = nk.quantize(x, "int4", row_counts=counts)
    assert_same_bits(got, on_host(nk.quantize, x, "int4", row_counts=counts))


def test_bad_arguments():
    x = np.ones((4, 9, 64), np.float32)
    with pytest.raises(ValueError, match=r"row_counts has shape \(3,\); expected one count for each matrix"):
        on_host(nk.quantize, x, "int8", row_counts=COUNTS[:3])
    with pytest.raises(TypeError, match="row_counts has dtype float32"):
        on_host(nk.quantize, x, "int8", row_counts=COUNTS.astype(np.float32))
    with pytest.raises(ValueError, match="binary has no code for the zeros"):
        on_host(nk.quantize, x, "binary", row_counts=COUNTS)

"""Calls on host arrays that are streamed in blocks: under `memory_limit`, for want of free memory, or for overlap."""

import math
import re
import threading
import tracemalloc

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.fifo_cache import FifoCache
from numbakern.call import blocking, streaming
from numbakern.runtime import backends, staging
from numbakern.runtime import strides as arithmetic
from tests.support.checks import assert_close, random, wide

KIB, MIB = 1 << 10, 1 << 20
everywhere = pytest.mark.targets("numpy", "sm_90")
# The blocks are the same on every back end, and the others would compile a kernel for each case.
mostly_numpy = pytest.mark.targets("numpy", exhaustive=["sm_90"], gpu=False)


@pytest.fixture
def streamed(backend, monkeypatch):
    """`streamed(limit, op, ...)` calls an op under a limit, and checks that it took blocks and kept to the limit."""
    schedules, run = [], streaming.run
    monkeypatch.setattr(streaming, "run", lambda call, found, *rest: schedules.append(found) or run(call, found, *rest))
    monkeypatch.setattr(blocking, "_schedules", FifoCache(256))
    device, peak = backends.device(), [0]
    if backend.startswith("emulator"):
        allocate = device.allocate

        def counted(nbytes, stream):
            storage = allocate(nbytes, stream)
            peak[0] = min(peak[0], device.free_memory(0))
            return storage

        monkeypatch.setattr(device, "allocate", counted)
        device.status.for_launch()

    def call(limit, op, *args, **kwargs):
        schedules.clear()
        peak[0] = free = device.free_memory(0)
        with nk.options(memory_limit=limit):
            result = op(*args, **kwargs)
        (call.schedule,) = schedules
        assert call.schedule.count > 1
        assert not backend.startswith("emulator") or free - peak[0] <= call.schedule.nbytes <= (limit or free)
        return result

    return call


@pytest.fixture
def uploads(monkeypatch, backend):
    """The size of each upload."""
    sizes, upload = [], backends.device().upload
    monkeypatch.setattr(backends.device(), "upload", lambda *args: sizes.append(args[0].nbytes) or upload(*args))
    return sizes


def integers(rng, shape, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def same(got, want):
    for one, other in zip(*((x if isinstance(x, tuple) else (x,)) for x in (got, want)), strict=True):
        assert type(one) is type(other)
        np.testing.assert_array_equal(one, other, strict=True)


def defined(op, *args, **kwargs):
    """The result of the whole call on the `numpy` back end."""
    with nk.options(backend="numpy"):
        return op(*args, **kwargs)


def mapped(path, array):
    array.tofile(path)
    return np.memmap(path, array.dtype, "r+", shape=array.shape)


# Products


@everywhere
@pytest.mark.parametrize(("m", "n", "k"), [(1000, 32, 32), (32, 1000, 32), (32, 32, 1000)])
def test_a_product_is_cut_along_its_long_axis_and_uploads_each_element_once(streamed, uploads, rng, m, n, k):
    a, b = integers(rng, (m, k)), integers(rng, (k, n))
    same(streamed(160 * KIB, nk.matmul, a, b), a @ b)
    assert sum(uploads) == a.nbytes + b.nbytes


@mostly_numpy
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((130, 150), (150, 140)),
        ((40, 20, 24), (40, 24, 20)),
        ((6, 1, 30, 40), (5, 40, 30)),
        ((9000,), (9000,)),
        ((3000,), (3000, 7)),
        ((3, 5, 2000), (2000,)),
    ],
)
def test_products_of_every_rank(streamed, rng, left, right):
    a, b = integers(rng, left), integers(rng, right)
    same(streamed(60 * KIB, nk.matmul, a, b), a @ b)


@mostly_numpy
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float16, np.float64, np.complex64, ">f4"])
def test_partial_sums_of_every_dtype(streamed, rng, dtype):
    a, b = integers(rng, (5, 9000), dtype), integers(rng, (9000, 6), dtype)
    same(streamed(64 * KIB, nk.matmul, a, b), defined(nk.matmul, a, b))


@everywhere
def test_the_epilogue_is_applied_once_to_sums_in_full_precision(streamed, rng):
    x, weight = integers(rng, (16, 4096), np.float16), integers(rng, (24, 4096), np.float16)
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 512, -512, 512, 512  # each of these sums overflows float16
    bias, residual = integers(rng, 24, np.float16), integers(rng, (16, 24), np.float16)
    got = streamed(200 * KIB, nk.linear, x, weight, bias, activation="relu", residual=residual)
    assert streamed.schedule.block_shape[-1] < 4096
    same(got, (np.maximum(wide(x) @ wide(weight).T + bias, 0) + residual).astype(np.float16))


@mostly_numpy
@pytest.mark.parametrize("beta", [0, 3])
@pytest.mark.parametrize(("m", "k"), [(900, 20), (20, 900)])
def test_addmm_into_its_own_term(streamed, rng, beta, m, k):
    a, b, c = integers(rng, (m, k)), integers(rng, (k, 20)), integers(rng, (m, 20))
    want = 2 * a @ b + beta * c
    c[...] = c if beta else np.nan
    assert streamed(64 * KIB, nk.addmm, c, a, b, alpha=2, beta=beta, out=c) is c
    same(c, want)


@everywhere
def test_a_gram_matrix_uploads_each_block_once(streamed, uploads, rng):
    x = integers(rng, (2000, 32))
    same(streamed(160 * KIB, nk.matmul, x.T, x), x.T @ x)
    assert sum(uploads) == x.nbytes


def test_two_views_of_a_small_array_share_one_upload(backend, uploads, rng):
    x = integers(rng, (64, 32))
    same(nk.matmul(x.T, x), x.T @ x)
    assert uploads == [x.nbytes]


@everywhere
def test_a_host_array_is_streamed_past_one_on_the_device(streamed, rng):
    a, b = integers(rng, (32, 1000)), integers(rng, (1000, 32))
    got = streamed(100 * KIB, nk.matmul, a, nk.asarray(b))
    assert isinstance(got, nk.Array)
    same(nk.asnumpy(got), a @ b)


@everywhere
def test_an_out_on_the_device_that_overlaps_an_operand(streamed, rng):
    x, y = integers(rng, 20000), integers(rng, 20001)
    memory = nk.asarray(y)
    streamed(130 * KIB, np.add, x, memory[:-1], out=memory[1:])
    same(nk.asnumpy(memory)[1:], x + y[:-1])


# Elementwise and row-wise ops

LAYOUTS = {
    "plain": lambda x: x,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@mostly_numpy
@pytest.mark.parametrize("into", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_of_operand_and_out(streamed, rng, layout, into):
    x = integers(rng, (150, 70))
    out = LAYOUTS[into](np.full(x.shape, np.nan))
    assert streamed(32 * KIB, nk.relu, LAYOUTS[layout](x), out=out) is out
    np.testing.assert_array_equal(out, np.maximum(x, 0))


@nk.elementwise
def sum_and_product(x, y, scale):
    return x + y, x * y * scale


@everywhere
def test_a_function_that_broadcasts_with_a_scalar_and_two_results(streamed, rng):
    x, y = integers(rng, (90, 1, 1)), np.broadcast_to(integers(rng, 40), (3, 40))
    same(streamed(32 * KIB, sum_and_product, x, y, 2.0), (x + y, x * y * 2))


@everywhere
@pytest.mark.parametrize("view", [np.s_[:-1], np.s_[1:], np.s_[:0:-1]], ids=["in place", "shifted", "reversed"])
def test_an_out_that_overlaps_the_operand(streamed, rng, view):
    x = integers(rng, 16385)
    want = np.maximum(x[:-1], 0)
    same(streamed(32 * KIB, nk.relu, x[:-1], out=x[view]), want)


@pytest.mark.targets("numpy")
def test_an_out_that_maps_the_same_file(streamed, rng, tmp_path):
    values = integers(rng, 16384)
    x = mapped(tmp_path / "x", values)
    out = np.memmap(tmp_path / "x", np.float32, "r+")[::-1]
    streamed(32 * KIB, nk.relu, x, out=out)
    same(np.asarray(out), np.maximum(values, 0))


@mostly_numpy
@pytest.mark.parametrize(
    "op",
    [
        nk.softmax,
        lambda x: nk.log_softmax(x, 0),
        lambda x: nk.normalize(x, 1),
        lambda x: nk.layer_norm(x, x[0, 0], x[0, 1], residual=x[1], return_sum=True),
        nk.silu_and_mul,
        lambda x: tuple(nk.topk(x, 3, 1)),
    ],
)
def test_row_wise_ops(streamed, rng, op):
    x = random(rng, (12, 20, 64), np.float32)
    got, want = streamed(48 * KIB, op, x), defined(op, x)
    for one, other in zip(*((y if isinstance(y, tuple) else (y,)) for y in (got, want)), strict=True):
        assert_close(one, other, 1e-6, 2e-5)


@mostly_numpy
@pytest.mark.parametrize(
    ("shape", "format", "settings"),
    [
        ((200, 128), "int8", {}),
        ((200, 128), "int4", {"group_size": 32}),
        ((30001,), "int4", {"group_size": 32}),
        ((3, 100, 96), "fp8_e4m3", {"group_size": (24, 32)}),
        ((200, 128), "fp8_e4m3", {"scale": 0.5}),
        ((12, 16, 128), "nvfp4", {}),
        ((200, 128), "q4_0", {}),
    ],
)
def test_quantization_keeps_its_bits(streamed, rng, shape, format, settings):
    x = random(rng, shape, np.float32)
    x[: len(x) // 2] *= 1e-7  # alone, these blocks would be too small for some formats
    got, want = streamed(64 * KIB, nk.quantize, x, format, **settings), nk.quantize(x, format, **settings)
    for one, other in zip(got._parts, want._parts, strict=True):
        assert one is other or one.tobytes() == other.tobytes()
    same(streamed(32 * KIB, nk.dequantize, got), nk.dequantize(want))


@everywhere
def test_an_array_that_is_too_small_to_quantize_is_refused_in_blocks_too(backend):
    with nk.options(memory_limit=64 * KIB), pytest.raises(ValueError, match="too small"):
        nk.quantize(np.full((200, 128), 1e-7, np.float32), "q4_0")


@mostly_numpy
@pytest.mark.parametrize(("m", "n"), [(600, 32), (4, 2000)])
def test_a_quantized_weight(streamed, rng, m, n):
    x, bias = random(rng, (m, 128), np.float16), random(rng, n, np.float16)
    weight = defined(nk.quantize, random(rng, (n, 128), np.float32), "int4", group_size=32)
    assert_close(streamed(128 * KIB, nk.linear, x, weight, bias), defined(nk.linear, x, weight, bias), 2e-3, 2e-2)


@pytest.mark.targets("numpy", gpu=False)
def test_bitlinear_fits_one_scale_to_the_whole_weight(streamed, rng):
    x, weight = random(rng, (600, 128), np.float32), random(rng, (32, 128), np.float32)
    weight[16:] *= 8
    assert_close(streamed(128 * KIB, nk.bitlinear, x, weight), nk.bitlinear(x, weight), 1e-6, 2e-5)


# Reductions and scans


@mostly_numpy
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("dtype", [bool, np.int8, nk.bfloat16, np.float32])
@pytest.mark.parametrize(("axis", "order"), [(None, "C"), (None, "F"), (0, "C"), (1, "C"), (-1, "F")])
def test_reductions(streamed, rng, name, dtype, axis, order):
    x, op = np.asarray(integers(rng, (1024, 2, 32), dtype), order=order), getattr(nk, name)
    same(streamed(48 * KIB, op, x, axis, keepdims=order == "F"), defined(op, x, axis, keepdims=order == "F"))


@everywhere
@pytest.mark.parametrize("special", [9, np.nan])
def test_argmax_gives_the_first_in_c_order_whichever_block_comes_first(streamed, rng, special):
    x = np.asfortranarray(integers(rng, (64, 256)))
    x[40, 3] = x[7, 200] = x[7, 255] = special
    same(streamed(32 * KIB, nk.argmax, x), np.int64(7 * 256 + 200))


@everywhere
def test_a_sum_of_blocks_is_not_rounded_between_them(streamed):
    x = np.full(16384, 2.0**-12, np.float32)
    x[0], x[-1] = 2.0**30, -(2.0**30)
    same(streamed(32 * KIB, nk.sum, x), np.float32(16382 / 4096))


@pytest.mark.targets("numpy")
def test_a_sum_casts_each_element_to_its_dtype_first(streamed):
    same(streamed(32 * KIB, nk.sum, np.full(16384, 1.75), dtype=np.int32), np.int32(16384))


@everywhere
def test_a_scan_carries_from_block_to_block(streamed, rng):
    x = integers(rng, 10000)
    same(streamed(64 * KIB, nk.cumsum, x), np.cumsum(x))


@mostly_numpy
@pytest.mark.parametrize("op", [nk.cumsum, nk.cumprod, nk.cummax, nk.cummin, nk.logcumsumexp])
@pytest.mark.parametrize(("axis", "dtype"), [(None, np.float32), (1, np.int16), (1, np.float16), (-1, np.float64)])
@pytest.mark.parametrize(("reverse", "exclusive"), [(False, False), (False, True), (True, False), (True, True)])
def test_scans(streamed, rng, op, axis, dtype, reverse, exclusive):
    x = rng.choice([-1, 1], (1, 9001, 3)).astype(dtype)
    settings = {"axis": axis, "reverse": reverse, "exclusive": exclusive}
    got, want = streamed(32 * KIB if axis == -1 else 64 * KIB, op, x, **settings), defined(op, x, **settings)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, 2 * np.finfo(got.dtype).eps ** 0.75 if op is nk.logcumsumexp else 0)


@mostly_numpy
def test_a_running_product_may_leave_the_range_between_blocks(streamed):
    x = np.repeat([2.0**10, 2.0**-10], 3000)
    got = streamed(64 * KIB, nk.cumprod, x)
    assert (got[0], got[3000], got[-1]) == (1024, np.inf, 1)
    same(got, defined(nk.cumprod, x))


def compose(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


@mostly_numpy
@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_that_does_not_commute(streamed, rng, reverse):
    pair = rng.choice([-1, 1], 5000).astype(np.float32), integers(rng, 5000)
    got = streamed(64 * KIB, nk.associative_scan, compose, pair, reverse=reverse)
    same(got, defined(nk.associative_scan, compose, pair, reverse=reverse))


@mostly_numpy
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(2, 4000), (400, 20)])
def test_a_linear_recurrence(streamed, rng, shape, reverse):
    a, b = rng.choice([-1, 1], shape[1]).astype(np.float32), integers(rng, shape)
    settings = {"reverse": reverse, "initial_state": integers(rng, shape[0]), "return_state": True}
    same(streamed(24 * KIB, nk.linear_recurrence, a, b, **settings), defined(nk.linear_recurrence, a, b, **settings))


# Limits and errors


def needed(op, *args):
    with nk.options(memory_limit=1), pytest.raises(nk.DeviceError, match="memory_limit is 1") as caught:
        op(*args)
    return int(re.search(r"needs (\d+) bytes", str(caught.value))[1])


@everywhere
@pytest.mark.parametrize("op", [lambda x: nk.concatenate([x, x]), nk.softmax], ids=["whole", "in rows"])
def test_the_error_gives_the_size_that_is_enough(backend, op):
    x = np.ones((8, 1024), np.float32)
    nbytes = needed(op, x)
    assert backend == "cuda" or nbytes == defined(needed, op, x)
    with nk.options(memory_limit=nbytes):
        same(op(x), defined(op, x))
    with nk.options(memory_limit=nbytes - 1), pytest.raises(nk.DeviceError, match=f"needs {nbytes} bytes"):
        op(x)


@everywhere
def test_the_limit_leaves_calls_on_device_arrays_alone(backend):
    with nk.options(memory_limit=1):
        same(nk.asnumpy(nk.relu(nk.asarray(np.ones(1024, np.float32)))), np.ones(1024, np.float32))


@pytest.mark.parametrize(
    ("limit", "error"), [(0, ValueError), (math.nan, ValueError), ("1", TypeError), (True, TypeError)]
)
def test_a_bad_limit(limit, error):
    with pytest.raises(error, match="memory_limit"):
        nk.options(memory_limit=limit)


def test_a_call_that_exceeds_the_free_memory(backend, monkeypatch, uploads, rng):
    monkeypatch.setattr(blocking, "LARGE_BYTES", 0)
    monkeypatch.setattr(backends.device(), "free_memory", lambda wanted: 40 * KIB)
    x = integers(rng, 16384)
    same(nk.relu(x), np.maximum(x, 0))
    assert max(uploads) <= 10 * KIB
    with pytest.raises(nk.DeviceError, match=r"needs \d+ bytes.*only 40960 are free"):
        nk.concatenate([x, x])


@nk.elementwise
def halved_by(x, y):
    return x // y


@everywhere
def test_a_fault_in_a_late_block_is_raised_once(streamed):
    x, y = np.full(8192, 6), np.full(8192, 2)
    y[5000:] = 0
    with pytest.raises(ZeroDivisionError):
        streamed(48 * KIB, halved_by, x, y)
    nk.synchronize()
    same(streamed(48 * KIB, halved_by, x, x), x // x)


@everywhere
def test_ctrl_c_leaves_the_next_call_right(streamed, uploads, monkeypatch, rng):
    x, upload = integers(rng, 16384), staging.upload

    def interrupted(*args):
        if len(uploads) == 3:
            uploads.append(0)
            raise KeyboardInterrupt
        return upload(*args)

    monkeypatch.setattr(staging, "upload", interrupted)
    with pytest.raises(KeyboardInterrupt):
        streamed(32 * KIB, nk.relu, x)
    same(streamed(32 * KIB, nk.relu, -x), np.maximum(-x, 0))


@everywhere
def test_capture_refuses_host_arrays_under_a_limit(backend):
    x = np.ones(16384, np.float32)
    with nk.options(memory_limit=32 * KIB), pytest.raises(ValueError, match=r"inside nk\.capture"):
        nk.capture(lambda: nk.relu(x))


def test_explain_describes_a_block(backend, uploads):
    a, b = np.broadcast_to(np.ones(64, np.float32), (2**16, 64)).copy(), np.ones((64, 64), np.float32)
    with nk.options(memory_limit=MIB):
        plan = nk.explain(nk.matmul, a, b)
    assert plan.blocks >= 64 and plan.kernel and plan.launches and not uploads
    assert nk.explain(nk.matmul, a[:64], b).blocks == 1


def test_a_large_product_overlaps_by_rows_whatever_the_limit(backend):
    a, b = np.empty((4096, 4096), np.float32), np.empty((4096, 4096), np.float32)
    blocks = nk.explain(nk.matmul, a, b).blocks
    with nk.options(memory_limit=1 << 30):
        assert nk.explain(nk.matmul, a, b).blocks == blocks > 1
    assert nk.explain(nk.matmul, a.T, a).blocks == nk.explain(nk.sum, a).blocks == 1


def test_a_limit_that_the_preferred_blocks_fit_keeps_the_bits(streamed, monkeypatch, rng):
    monkeypatch.setattr(blocking, "LARGE_BYTES", 0)
    monkeypatch.setattr(blocking, "BLOCK_COST", 256)
    monkeypatch.setattr(blocking, "_PREFERRED_BYTES", 64 * KIB)
    x = random(rng, (1024, 32), np.float32)
    results = [streamed(limit, nk.matmul, x.T, x) for limit in (None, 160 * KIB, MIB)]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


@pytest.mark.parametrize("limit", [MIB, None])
def test_the_numpy_back_end_does_not_copy_a_memmap_whole(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(blocking, "_PREFERRED_BYTES", MIB)
    x = mapped(tmp_path / "x", np.ones((4096, 1024), np.float32))
    out = mapped(tmp_path / "y", np.zeros((1024, 4096), np.float16))
    with nk.options(backend="numpy", memory_limit=limit):
        tracemalloc.start()
        try:
            total, _ = nk.sum(x.T), nk.relu(x.T, out=out)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert total == x.size and out.all()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("nbytes", [4, 30, 100, 10**4])
def test_chunks_cover_an_array_in_c_order(nbytes):
    x = np.arange(5 * 3 * 7, dtype=np.int32).reshape(5, 3, 7)
    pieces = [(offset, x[key].ravel()) for offset, key in arithmetic.chunks(x.shape, 4, nbytes)]
    assert all(offset == piece[0] * 4 and piece.nbytes <= nbytes for offset, piece in pieces)
    same(np.concatenate([piece for _, piece in pieces]), x.ravel())


# Sizes at which the GPU's streams, staging threads and pinned results take part


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, 48 * MIB])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_arrays(rng, layout, limit):
    values = integers(rng, (6001, 4000))
    x, out = LAYOUTS[layout](values), LAYOUTS[layout](np.full(values.shape, np.nan, np.float32))
    with nk.options(memory_limit=limit):
        for _ in range(2):
            assert np.array_equal(nk.relu(x), np.maximum(values, 0))
        assert np.array_equal(nk.relu(x, out=out), np.maximum(values, 0))
        assert np.array_equal(nk.sum(x, 0), values.sum(0))


@pytest.mark.gpu
def test_large_arrays_carry_from_block_to_block_with_no_limit(rng):
    x = integers(rng, (1 << 19, 256))
    assert nk.explain(nk.matmul, x.T, x).blocks > 1
    assert np.array_equal(nk.matmul(x.T, x), x.T @ x)
    assert np.array_equal(nk.cumsum(x, 0), np.cumsum(x, 0))
    assert nk.sum(x) == x.sum(dtype=np.float64)


@pytest.mark.gpu
def test_a_streamed_product_keeps_to_the_limit(rng):
    a, b, pool = integers(rng, (1 << 17, 1024)), integers(rng, (1024, 64)), backends.device().pool
    nk.release_memory()
    before = pool.in_use()
    pool.peak(reset=True)
    with nk.options(memory_limit=64 * MIB):
        got = nk.matmul(a, b)
    assert pool.peak() - before <= 64 * MIB
    assert np.array_equal(got, a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", ["default", "per thread", "own"])
def test_threads_stream_at_once(rng, stream):
    a, b, device = integers(rng, (16384, 1024)), integers(rng, (1024, 1024)), backends.device()
    want, right = a @ b, []

    def work(scale):
        with device.context.current():
            handle = {"default": None, "per thread": 2}.get(stream, device.context.new_stream())
        with nk.options(backend="cuda", memory_limit=None if scale % 2 else 64 * MIB):
            right.extend(np.array_equal(nk.matmul(a, b * scale, stream=handle), want * scale) for _ in range(3))

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 12

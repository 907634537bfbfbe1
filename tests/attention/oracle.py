"""Inputs for attention, and its comparison with the float64 reference."""

import itertools
import re

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, wide

KERNELS = ["wgmma", "mma", "decode", "tiled"]


def forcing(kernel):
    if kernel in ("wgmma", "bf16x6_wgmma", "stream", "mixed", "mla_wgmma") and not hardware().hopper:
        pytest.skip("it needs a Hopper GPU")
    return nk.options(kernel=kernel)


def inputs(rng, batch, heads, kv_heads, queries, keys, head_dim=64, head_dim_v=None, dtype=nk.bfloat16):
    shapes = (heads, queries, head_dim), (kv_heads, keys, head_dim), (kv_heads, keys, head_dim_v or head_dim)
    return [random(rng, (batch, *shape), dtype) for shape in shapes]


def in_pages(rng, k, v, page_size):
    """Dense keys and values, whose length is a multiple of `page_size`, as shuffled pages and their table."""
    count = k.shape[0] * k.shape[2] // page_size
    order = rng.permutation(count)
    pages = [x.swapaxes(1, 2).reshape(count, page_size, x.shape[1], x.shape[3])[order] for x in (k, v)]
    return *pages, order.argsort().reshape(k.shape[0], -1).astype(np.int32)


def expected(op, q, k, v, *others, k_scale=None, v_scale=None, **settings):
    heads = (-1, 1, 1) if op is nk.scaled_dot_product_attention else (-1, 1)
    k, v = (
        wide(x) if scale is None else wide(x) * np.float32(wide(scale)).reshape(heads)
        for x, scale in ((k, k_scale), (v, v_scale))
    )
    with nk.options(backend="numpy"):
        return op(wide(q), k, v, *others, return_lse=True, **settings)


def assert_refused(message, call, *indices):
    """`call(*indices)` raises this error, whichever of them are on the host and whichever on the device."""
    for places in itertools.product((np.asarray, nk.asarray), repeat=len(indices)):
        with pytest.raises(ValueError, match=re.escape(message)):
            call(*(place(x) for place, x in zip(places, indices, strict=True)))
            nk.synchronize()


def check(kernel, op, q, k, v, *others, **settings):
    """Run one kernel into guarded outputs, and compare them with float64. Returns the result."""
    want, want_lse = expected(op, q, k, v, *others, **settings)
    half = q.dtype.itemsize == 2
    lse_dtype = np.float32 if half else q.dtype
    with forcing(kernel), guarded(want.shape, q.dtype) as got, guarded(want_lse.shape, lse_dtype) as lse:
        op(q, k, v, *others, return_lse=True, out=(got, lse), **settings)
    # Half types round p and the result. Others gather a few roundings in each score.
    rms = epsilon(q.dtype) * (0.6 if half else 12)
    assert_close(got, want, rms, 40 * rms)
    tolerance = 200 * epsilon(lse_dtype)
    np.testing.assert_allclose(wide(lse), want_lse, rtol=tolerance, atol=tolerance)
    return nk.asnumpy(got)

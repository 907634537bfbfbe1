"""The backward pass by itself, and its comparison with the float64 reference."""

import contextlib
import functools

import numpy as np

import numbakern as nk
from numbakern.attention import op as forward
from numbakern.attention.grad import DENSE_BACKWARD, PACKED_BACKWARD
from numbakern.attention.settings import as_settings
from numbakern.base import dtypes
from tests.attention.oracle import forcing
from tests.support.checks import assert_close, epsilon, guarded, random, wide

KERNELS = ["wgmma", "mma", "tiled"]


def backward(q, k, v, *starts, dy=None, d_lse=None, deterministic=True, **settings):
    """The backward op with all its arguments. The reference does the forward pass, so that it need not be compiled."""
    parsed = as_settings(settings.get("causal", False), *map(settings.get, ("window", "scale", "softcap")), None, False)
    extras = settings.get("sinks"), *(starts or map(settings.get, ("mask", "q_lengths", "kv_lengths")))
    with nk.options(backend="numpy"):
        attend = forward.PACKED if starts else forward.DENSE
        result, statistics = attend(
            wide(q), wide(k), wide(v), *extras, None, None, settings=parsed._replace(return_statistics=True)
        )
    mask = settings.get("mask")
    if not parsed.prescales(q.dtype, None if mask is None else mask.dtype):  # row_max is then a bare product
        statistics[..., 0] /= parsed.scale_for(q.shape[-1])
    dy = random(np.random.default_rng(1), result.shape, q.dtype) if dy is None else dy
    d_lse = None if d_lse is None else d_lse.astype(dtypes.computed_as(q.dtype))
    saved = result.astype(q.dtype), statistics.astype(dtypes.computed_as(q.dtype))
    op = PACKED_BACKWARD if starts else DENSE_BACKWARD
    return functools.partial(op, q, k, v, *saved, dy, d_lse, *extras, settings=parsed, deterministic=deterministic)


def check(kernel, q, k, v, *starts, **settings):
    """Run one kernel into guarded outputs, and compare them with float64. Returns the gradients."""
    call = backward(q, k, v, *starts, **settings)
    floats = [None if x is None else wide(x) for x in call.args[:7]]
    want = call.func.reference(*floats, *(x if x is None else np.asarray(x) for x in call.args[7:]), **call.keywords)
    with forcing(kernel), contextlib.ExitStack() as stack:
        got = call(out=tuple(stack.enter_context(guarded(x.shape, q.dtype)) for x in (q, k, v)))
    # Half types round the result, ds and the gradient. The largest gradients are many times the RMS.
    rms = epsilon(q.dtype) * (0.8 if q.dtype.itemsize == 2 else 16)
    for found, true in zip(got, want, strict=True):
        assert_close(found, true, rms, 4 * rms * np.abs(true).max() / (np.sqrt(np.mean(true**2)) or 1))
    return [nk.asnumpy(x) for x in got]

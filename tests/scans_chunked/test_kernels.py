"""Each kernel, forced, against the float64 definition."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.options import override
from numbakern.scans.chunked.plans import ChunkedConfig
from tests.scans_chunked.models import BF16, OPS, check, inputs, with_random_state


@pytest.mark.parametrize("model", OPS)
def test_chunked_kernel(backend, rng, model):
    given = inputs(rng, model, BF16, batch=2, length=277, keys=24, values=24)
    with nk.options(kernel="chunked"):
        check(model, with_random_state(rng, model, given))


@pytest.mark.parametrize("model", OPS)
def test_recurrent_kernel(backend, rng, model):
    given = inputs(rng, model, np.float32, batch=2, length=11, keys=24, values=24)
    with nk.options(kernel="recurrent"):
        check(model, with_random_state(rng, model, given))


@pytest.mark.parametrize("model", ["mamba3", "delta"])
def test_chunked_segments(backend, rng, model):
    given = inputs(rng, model, BF16, length=150, keys=24, values=24) | {"cu_seqlens": np.array([0, 20, 20, 150])}
    with override(kernel="chunked", config=ChunkedConfig(2, segments=4)):
        check(model, with_random_state(rng, model, given))

"""The forward kernels of the causal convolution."""

import numpy as np
import pytest

from numbakern.base import options
from numbakern.scans.causal_conv1d.plans import SlidingConfig
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check, with_random_state


@pytest.mark.parametrize(("channels", "taps"), [(7, 1), (5, 11), pytest.param(8, 7, marks=pytest.mark.exhaustive)])
def test_convolution_of_any_width(backend, rng, channels, taps):
    check(
        ops.causal_conv1d,
        with_random_state(rng, ops.causal_conv1d, ops.causal_conv1d(rng, np.float32, 2, 23, channels, taps)),
    )


def test_a_thread_slides_over_several_chunks(backend, rng):
    with options.override(kernel="sliding", config=SlidingConfig(4, 8, 3)):
        check(ops.causal_conv1d, ops.causal_conv1d(rng, np.float32, 2, 61))

"""Sizes that only a GPU runs in good time."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans.linear_attention.models import BF16, OPS, check, inputs, main_operand, with_random_state
from tests.support.checks import assert_close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model", "keys", "values"),
    [
        ("mamba2", 128, 64),
        ("mamba3", 128, 64),
        ("keyed", 64, 128),
        ("delta", 128, 128),
        ("kimi", 128, 128),
        ("rwkv7", 64, 64),
    ],
)
def test_a_long_sequence_is_cut_into_segments(rng, model, keys, values):
    given = with_random_state(rng, model, inputs(rng, model, BF16, length=1501, heads=1, keys=keys, values=values))
    plan = nk.explain(OPS[model], **given)
    assert plan.kernel == "chunked" and plan.config.segments > 1
    y = check(model, given)[0]
    assert all(np.array_equal(OPS[model](**given), nk.asnumpy(y)) for _ in range(5))


@pytest.mark.parametrize("kernel", ["chunked", "recurrent"])
@pytest.mark.parametrize("sizes", [{"batch": 65536, "heads": 1}, {"batch": 1, "heads": 65536}])
def test_more_sequences_or_heads_than_a_grid_axis_holds(rng, kernel, sizes):
    given = inputs(rng, "delta", BF16, length=2, keys=8, values=8, **sizes)
    with nk.options(kernel=kernel):
        check("delta", given)


@pytest.mark.parametrize("kernel", ["chunked", "recurrent"])
def test_offsets_beyond_32_bits(rng, kernel):
    given = inputs(rng, "linear", BF16, length=5, heads=1)
    spread = nk.empty((1, 5, 2**24, 32), BF16)[:, :, :1]
    spread[...] = nk.asarray(main_operand(given))
    with nk.options(kernel=kernel):
        assert_close(nk.linear_attention(**given | {"v": spread}), nk.linear_attention(**given), 0)

"""Every op against its definition, over seeded shapes, strides, dtypes and options."""

import numpy as np
import pytest
from hypothesis import Phase, given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.base.hardware import KNOWN
from numbakern.call.explain import program_of
from tests.hardening import layouts
from tests.hardening.catalogue import FLOATS, SIZES, each_op, mapped, same_bits
from tests.support.strategies import seeded

LENGTHS, WIDTHS = [17, 1, 2, 5, 16, 33, 64, 65, 130], [24, 1, 2, 3, 8, 17, 60, 64, 128, 136]
CHOICES = {"B": [2, 1, 5], "H": [2, 1, 3], "T": LENGTHS, "S": LENGTHS, "D": WIDTHS, "E": WIDTHS, "Z": [8, 1, 5, 64]}


@st.composite
def calls(draw, op):
    """A dtype, arrays on the host, a layout for each, and keywords."""
    sizes = {axis: max(draw(st.sampled_from(values)), op.least.get(axis, 1)) for axis, values in CHOICES.items()}
    dtype, seed = draw(st.sampled_from(FLOATS)), draw(st.integers(0, 99))
    arrays = op.inputs(dtype, seed, **sizes)
    arrays = {name: x for name, x in arrays.items() if not (op.arrays[name].optional and draw(st.booleans()))}
    usual = draw(st.sampled_from(list(layouts.LAYOUTS)))
    places = {name: draw(st.sampled_from([usual, "contiguous"])) for name in arrays}
    keywords = {name: draw(st.sampled_from(values)) for name, values in op.options.items()}
    if op.keeps_state and draw(st.booleans()):
        _, state = op.oracle(op.inputs(dtype, seed + 1, **sizes | {"T": SIZES["K"]}))
        keywords["initial_state"] = mapped(lambda x: x.astype(np.promote_types(dtype, np.float32)), state)
    return dtype, arrays, places, keywords


def check(op, dtype, arrays, places, keywords):
    there = {name: layouts.placed(x, places[name]) for name, x in arrays.items()}
    result = op(there, **keywords)
    op.assert_close(result, op.oracle(arrays, **keywords), dtype)
    assert all(name.endswith("_cache") or same_bits(there[name], x) for name, x in arrays.items())
    return there


@each_op()
@seeded(15)
@given(data=st.data())
def test_definitions_and_plans(op, data):
    dtype, arrays, places, keywords = data.draw(calls(op))
    with nk.options(backend="numpy"):
        there = check(op, dtype, arrays, places, keywords)
        for hardware in KNOWN:
            for launch in program_of(op, (there,), keywords, hardware).launches:
                assert launch.geometry.shared_bytes <= hardware.shared_per_block


@pytest.mark.exhaustive
@each_op()
@seeded(3, phases=[Phase.generate])  # shrinking would compile for minutes
@given(data=st.data())
def test_kernels(backend, op, data):
    check(op, *data.draw(calls(op)))

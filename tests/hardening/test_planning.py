"""What every op would launch on each card. Nothing is compiled, so large sizes and all the cards cost little."""

from dataclasses import replace

import numpy as np
import pytest

from numbakern.base.hardware import H100, KIB, KNOWN, RTX_4090, T4
from numbakern.call.explain import program_of
from tests.hardening.catalogue import FLOATS, each_op, sized


def launches(op, hardware, dtype=np.float16, **changes):
    """The arrays are never touched, so even large ones take no memory."""
    sizes, small = sized(**changes), op.inputs(dtype)
    arrays = {name: np.empty([sizes[axis] for axis in arg.axes], small[name].dtype) for name, arg in op.arrays.items()}
    return program_of(op, (arrays,), {}, hardware).launches


@each_op()
@pytest.mark.parametrize("hardware", [T4, H100], ids=["T4", "H100"])
def test_more_rows_or_heads_than_a_grids_short_axes_hold(op, hardware):
    for changes in ({"B": 70_000, "H": 1}, {"B": 1, "H": 70_000}):
        found = launches(op, hardware, T=2, S=4, D=8, E=8, **changes)
        assert found and all(max(launch.geometry.grid[1:]) <= 65535 for launch in found)


@each_op()
def test_lengths_share_a_few_kernels(op):
    kernels = {
        launch.source for length in (*range(1, 20), *range(20, 301, 7)) for launch in launches(op, H100, T=length)
    }
    retries = {kernel for kernel in kernels if getattr(kernel.config, "retries", False)}
    assert len(retries) <= 1 or len(kernels) <= 12
    assert len(kernels - retries) <= 13  # with the fills, copies and reductions round the main ones


@each_op()
def test_the_widest_heads_fit_small_cards(op):
    cards = [replace(T4, shared_per_block=48 * KIB), T4, RTX_4090]
    for hardware, dtype in ((hardware, dtype) for hardware in cards for dtype in FLOATS):
        for launch in launches(op, hardware, dtype, B=1, T=300, S=300, D=512, E=512):
            assert launch.geometry.shared_bytes <= hardware.shared_per_block, (hardware.name, dtype, launch.source)


@each_op()
def test_every_card_has_a_kernel_for_every_dtype(op):
    assert all(launches(op, hardware, dtype) for hardware in KNOWN for dtype in FLOATS)

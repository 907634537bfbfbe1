"""Accumulator tiles, shared-memory layouts and typed arguments."""

from typing import TYPE_CHECKING

import numpy as np
import pytest

from numbakern.base.dtypes import FLOAT32
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Buffer, Repeated, SharedLayout, Union, aligned
from numbakern.call.op import Op
from numbakern.call.view import Spec
from numbakern.compiler.parameters import Arguments
from tests.support.checks import assert_close, random
from tests.tiles.probe import LAYOUT

if TYPE_CHECKING:
    import tests.tiles.probe

PROBE = KernelRef("probe", lambda: tests.tiles.probe.build)


def probe(names, *arrays):
    def lower(program, out, *views):
        arguments = Arguments(
            **{name: view.tensor(1) for name, view in zip(names, views, strict=True)}, out=out.tensor()
        )
        program.launch(PROBE, None, arguments, grid=1, block=32, shared=LAYOUT.nbytes)

    return Op("probe", ("q", "k", "v"), lambda *_: Spec((16, 16), FLOAT32), None, lower)(*arrays)


@pytest.fixture
def arrays(rng):
    return [random(rng, shape, np.float16) for shape in ((16, 32), (32, 32), (32, 16))]


def test_operations_on_whole_tiles_match_numpy(backend, arrays):
    q, k, v = (x.astype(np.float64) for x in arrays)
    rows, columns = np.ogrid[:16, :32]
    p = np.exp(q @ k.T) * ((columns >= 1) & (columns < 20 + rows))
    want = np.tril(p / p.sum(1, keepdims=True) @ v * np.arange(1, 17) / 2, 2)
    assert_close(probe("qkv", *arrays), want, 1e-3, 2e-2)


def test_arguments_that_change_places_are_refused(backend, arrays):
    with pytest.raises(AssertionError, match=r"takes \('q\.address', 'q\.strides', 'k\.address'"):
        probe("kqv", *arrays)


def test_a_layout_places_its_buffers_in_order():
    stages = Repeated(3, k=256, v=128)
    layout = SharedLayout(q=100, main=aligned(128, Union(stage=stages, out=512)), absent=0, flags=aligned(8, 4))
    assert layout["v"] == Buffer(start=128, nbytes=128, copies=3, stride=384, offset=256)
    assert (layout["out"].start, layout["stage"].stride, layout["flags"].start, layout.nbytes) == (128, 384, 1280, 1284)
    with pytest.raises(AssertionError, match="two buffers"):
        SharedLayout(k=4, stage=stages)

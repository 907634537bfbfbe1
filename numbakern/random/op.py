"""The op that fills an array with random numbers, and moves the stream's position past them."""

from typing import TYPE_CHECKING, Any

from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.compiler.parameters import Arguments
from numbakern.random.params import LAYOUT, TILE_PAIRS, Draw, PhiloxConfig, Stream
from numbakern.random.reference import draw_on_host

if TYPE_CHECKING:
    import numbakern.random.philox

_RESERVE = KernelRef("philox_reserve", lambda: numbakern.random.philox.build_reserve)
_PHILOX = KernelRef("philox", lambda: numbakern.random.philox.build)


def _check(position: View, *, draw: Draw, shape: tuple[int, ...]) -> Spec:
    return Spec(shape, draw.dtype)


def _lower(program: Program, y: View, position: View, *, draw: Draw, **_: Any) -> None:
    start = program.scratch((), dtypes.INT64)
    reserving = Arguments(position=position.address, start=start.address, words=draw.words(y.size))
    program.launch(_RESERVE, None, reserving, grid=1, block=1)
    stream = Stream(*map(program.scalar, range(len(Stream._fields))))
    config = PhiloxConfig(draw, fast_float64=not program.hardware.slow_float64)
    program.launch(
        _PHILOX,
        config,
        Arguments(out=y.address, size=y.size, start=start.address, stream=stream),
        grid=ceil_div(y.size, TILE_PAIRS * draw.per_pair),
        block=config.threads,
        shared=LAYOUT.nbytes,
    )


DRAW = Op("random", ("position",), _check, draw_on_host, _lower, updates=("position",))
"""`position` is a 0-d int64: the words that the stream has given so far. The runtime scalars are a `Stream`."""

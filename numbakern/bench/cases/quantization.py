"""Quantizers and dequantizers, against a copy. A format is followed by its group where that is not the default."""

from typing import Any

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.call.creation import assign

SHAPE = "32768x8192"
ONE_PASS = ("int8", "fp8_e4m3:128", "fp8_e4m3:128x128", "int4", "int4:128", "mxfp4", "q8_0", "q4_0")
TWO_PASSES = ("fp8_e4m3:tensor", "nvfp4", "ternary")
"""A scale for the whole tensor needs a second read."""

_BAND = 128


def _input(state: State) -> tuple[nk.Array, dict[str, Any], Any]:
    """The array, `quantize`'s settings, and the exact values of the last rows once they are quantized.

    The array repeats a band of rows, so that the band alone has the same scales, even those of the whole tensor.
    """
    rows, columns = state.extents()
    format, _, group = state["format"].partition(":")
    lengths = tuple(int(length) for length in group.split("x") if length.isdecimal())
    settings = {"format": format, "group_size": (lengths[0] if len(lengths) == 1 else lengths) or group or None}
    if rows > _BAND and rows % _BAND:
        raise ValueError(f"the shape has {rows} rows; expected at most {_BAND}, or a multiple of it")
    band, x = state.normal((min(rows, _BAND), columns), nk.bfloat16), nk.empty((rows, columns), nk.bfloat16)
    assign(x.reshape(-1, *band.shape), band)
    on_host = nk.asnumpy(band)
    with nk.options(backend="numpy"):
        return x, settings, nk.dequantize(nk.quantize(on_host, **settings))


@benchmark(axes={"format": ONE_PASS + TWO_PASSES, "shape": [SHAPE]}, target=Target("Quantizers", floor=0.85, goal=0.97))
def quantize(state: State) -> None:
    x, settings, want = _input(state)
    sample = nk.quantize(x, **settings)
    reads = 2 if sample.group_size == "tensor" or sample.global_scale is not None else 1
    state.bytes, state.elements = reads * x.nbytes + sample.nbytes, x.size
    state.copy_peer()
    state.check(lambda q: (nk.dequantize(q)[-len(want) :], want), tolerance=0)
    state.exec(lambda launch: nk.quantize(x, **settings))


@benchmark(
    axes={"format": ["fp8_e4m3:128", "int4:128", "nvfp4"], "dtype": ["bfloat16", "float32"], "shape": [SHAPE]},
    target=Target("Dequantizers", floor=0.85, goal=0.97),
)
def dequantize(state: State) -> None:
    x, settings, values = _input(state)
    q, want = nk.quantize(x, **settings), values.astype(state["dtype"])
    state.bytes, state.elements = q.nbytes + q.size * want.itemsize, q.size
    state.copy_peer()
    state.check(lambda y: (y[-len(want) :], want), tolerance=0)
    state.exec(lambda launch: nk.dequantize(q, want.dtype))

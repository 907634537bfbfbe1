"""Distances and kernel sums between two sets of points. A shape is M x N x D."""

import math
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_FLOORS = {3: (8, 20), 128: (3, 6)}
_CHECKED, _PEER_ROWS = 8, 4096


def _gaussian(squared: float, scale: float) -> float:
    return math.exp(scale * squared)


def _gaussian_in_blocks(torch: Any, x: Any, y: Any, scale: float) -> Any:
    """The norms and the scale go into one float32 product, so a block is written, raised in place and summed."""
    x_norms, y_norms = x.square().sum(1, keepdim=True), y.square().sum(1, keepdim=True)
    padding = (0, -(x.shape[1] + 2) % 4)
    a = torch.nn.functional.pad(scale * torch.cat([-2 * x, x_norms, torch.ones_like(x_norms)], 1), padding)
    b = torch.nn.functional.pad(torch.cat([y, torch.ones_like(y_norms), y_norms], 1), padding)
    return torch.cat([(rows @ b.T).exp_().sum(1) for rows in a.split(_PEER_ROWS)])


def _some_squares(x: Any, y: Any) -> Any:
    wide = nk.asnumpy(y).astype(np.float64)
    return np.array([np.square(wide - point).sum(1) for point in nk.asnumpy(x[:_CHECKED])])


@benchmark(axes={"shape": ["100000x100000x3", "100000x100000x128"]})
def kernel_sum(state: State) -> None:
    m, n, d = state.extents()
    x, y, scale = state.normal((m, d), np.float32), state.normal((n, d), np.float32), -2 / d
    floor, goal = _FLOORS[3 if d < 16 else 128]
    state.target = Target(f"Gaussian kernel_sum, float32, D = {d}", floor=floor, goal=goal)
    state.elements = m * n
    state.torch_peer("PyTorch in blocks", _gaussian_in_blocks, x, y, scale, tolerance=1e-5)
    state.check(lambda sums: (sums[:_CHECKED], np.exp(scale * _some_squares(x, y)).sum(1)), tolerance=1e-6)
    state.exec(lambda launch: nk.kernel_sum(_gaussian, x, y, args=(scale,), stream=launch.stream))


@benchmark(axes={"shape": ["16384x16384x3", "16384x16384x128"]})
def cdist(state: State) -> None:
    m, n, d = state.extents()
    x, y = state.normal((m, d), np.float32), state.normal((n, d), np.float32)
    state.bytes = x.nbytes + y.nbytes + 4 * m * n
    state.torch_peer("PyTorch", lambda torch, x, y: torch.cdist(x, y), x, y, tolerance=1e-5)
    state.check(lambda distances: (distances[:_CHECKED], np.sqrt(_some_squares(x, y))), tolerance=2e-7)
    state.exec(lambda launch: nk.cdist(x, y, stream=launch.stream))

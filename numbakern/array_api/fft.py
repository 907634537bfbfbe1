"""The standard's `fft` extension. The transforms are lent."""

import typing as _typing

import numpy as _np

from numbakern.arrays.ranges import arange as _arange

_NUMPYS = ("fft", "ifft", "fftn", "ifftn", "rfft", "irfft", "rfftn", "irfftn", "hfft", "ihfft", "fftshift", "ifftshift")
globals().update({name: getattr(_np.fft, name) for name in _NUMPYS})
__all__ = ["fftfreq", "rfftfreq"]
__all__ += _NUMPYS


def fftfreq(n: int, /, *, d: float = 1.0, dtype: _typing.Any = None, device: int | None = None) -> _typing.Any:
    """The frequency of each element of the `fft` of `n` samples that lie `d` apart.

    >>> nk.array_api.fft.fftfreq(4).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    bins = _np.fft.ifftshift(_arange(-(n // 2), n - n // 2, device=device))
    return (bins * (1.0 / (n * d))).astype(dtype, copy=False)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: _typing.Any = None, device: int | None = None) -> _typing.Any:
    """The same for `rfft`.

    >>> nk.array_api.fft.rfftfreq(4).tolist()
    [0.0, 0.25, 0.5]
    """
    return (_arange(n // 2 + 1, device=device) * (1.0 / (n * d))).astype(dtype, copy=False)


if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...

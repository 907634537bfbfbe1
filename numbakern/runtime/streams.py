"""Other libraries' streams as integer handles."""

from typing import Any

import numpy as np

from numbakern.base import options

LEGACY, PER_THREAD = 1, 2
"""CUDA's names for its two default streams. Here the legacy one is always 0."""


def handle_of(stream: Any) -> int:
    """The handle of an integer, or of a stream of cuda.core, PyTorch, CuPy or Numba."""
    handle = stream
    if protocol := getattr(stream, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif not isinstance(stream, int | np.integer):
        found = (getattr(stream, name) for name in ("cuda_stream", "ptr", "handle") if hasattr(stream, name))
        handle = next(found, None)
        if handle is not None:
            handle = int(getattr(handle, "value", handle) or 0)
    if not isinstance(handle, int | np.integer) or isinstance(handle, bool):
        raise TypeError(f"stream is {stream!r}; expected a handle, or a stream of cuda.core, PyTorch, CuPy or Numba")
    if handle < 0:
        raise ValueError(f"stream is {stream!r}; expected a handle, which is never negative")
    return 0 if handle == LEGACY else int(handle)


def for_call(stream: Any) -> int:
    """The stream that a call's work goes to. While a graph is being captured, that is the graph's."""
    chosen = options.current.get()
    handle = chosen.stream if stream is None else handle_of(stream)
    return handle if chosen.capture is None else chosen.capture.stream

"""Other libraries' streams as integer handles."""

import sys
from typing import Any

import numpy as np

from numbakern.base import options

LEGACY, PER_THREAD = 1, 2
"""CUDA's names for its two default streams. Here the legacy one is always 0, but the driver is given
`stream or LEGACY`: with CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM set, the bindings take 0 for the other."""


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


def of_other_libraries(index: int) -> list[int]:
    """Where a library may be working on GPU number `index`: the default stream, and the libraries' current ones."""
    found = [0]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        found.append(handle_of(torch._C._cuda_getCurrentRawStream(index)))
    if cupy := sys.modules.get("cupy"):
        found.append(handle_of(cupy.cuda.get_current_stream(index).ptr))
    return found


def for_call(stream: Any) -> int:
    """The stream that a call's work goes to. While a graph is being captured, that is the graph's."""
    chosen = options.current.get()
    handle = chosen.stream if stream is None else handle_of(stream)
    return handle if chosen.capture is None else chosen.capture.stream

"""Refusing PyTorch's and CuPy's ops inside `capture`, where they would run once and never be replayed."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from numbakern.runtime.device import Device
from numbakern.runtime.recording import refused

_REMEDY = "Use numbakern's ops, or run it outside the function."


@contextlib.contextmanager
def refusing(device: Device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules:
            stack.enter_context(_torch_mode()())
        if "cupy" in sys.modules and device.backend == "cuda":
            stack.enter_context(_watching_cupy(sys.modules["cupy"], device.index))
        yield


@functools.cache
def _torch_mode() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refusing(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or else the first op would import Dynamo

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not op.is_view and "empty" not in op.__name__:
                raise refused(f"PyTorch's {op} cannot run", _REMEDY)
            return op(*args, **kwargs or {})

    return Refusing


@contextlib.contextmanager
def _watching_cupy(cupy: Any, index: int) -> Iterator[None]:
    """CuPy has no hook on its launches. So its current stream captures them, and the graph must come out empty."""
    from cuda.bindings import driver as cu

    from numbakern.runtime.cuda.driver import checked

    with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True) as stream:
        checked(cu.cuStreamBeginCapture(stream.ptr, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            failed, graph = cu.cuStreamEndCapture(stream.ptr)
            if not failed:
                failed = checked(cu.cuGraphGetNodes(graph))[1]
                cu.cuGraphDestroy(graph)
    if failed:
        raise refused("CuPy's ops cannot run", _REMEDY)

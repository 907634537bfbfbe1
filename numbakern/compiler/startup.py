"""Loading numba-cuda so that it compiles under any NumPy, and with no GPU."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.cudadrv.error import NvvmSupportError

from numbakern.base.errors import DeviceError
from numbakern.compiler import guard, toolchain


@contextlib.contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Hold Numba's compiler lock, with its two reads of the outside world answered.

    Compiling a call to a device function asks the driver for the current device. And numba-cuda reads
    `np.row_stack`, which NumPy 2.5 removed, when it loads its registries on the first compile.
    """
    with guard.compiling(), global_compiler_lock, contextlib.ExitStack() as undo:
        try:
            nvvm.NVVM()
            nvvm.LibDevice()
        except (NvvmSupportError, RuntimeError, OSError) as error:
            raise DeviceError(f"The CUDA compiler, NVVM, could not be loaded ({error}). {toolchain.REMEDY}") from None
        if not hasattr(np, "row_stack"):
            vars(np)["row_stack"] = np.vstack
            undo.callback(delattr, np, "row_stack")
        ask_driver, compiler = dispatcher.get_current_device, threading.get_ident()
        undo.callback(setattr, dispatcher, "get_current_device", ask_driver)
        # Another thread may be launching a kernel of the user's own, and needs the true answer.
        dispatcher.get_current_device = lambda: (
            SimpleNamespace(compute_capability=capability) if threading.get_ident() == compiler else ask_driver()
        )
        _load_array_functions()
        yield


@functools.cache
def _load_array_functions() -> None:
    """As it loads, this registry imports a hundred modules of SciPy's, only to learn whether SciPy is there."""
    from numba.cuda.np import linalg

    ensure_blas = linalg.ensure_blas
    if find_spec("scipy"):
        linalg.ensure_blas = lambda: None
    try:
        importlib.import_module("numba.cuda.np.arraymath")
    finally:
        linalg.ensure_blas = ensure_blas


def nvvm_version() -> str:
    with compiling_for((0, 0)):
        return "{}.{}".format(*nvvm.NVVM().get_version())

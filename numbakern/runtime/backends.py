"""Which back end is in force, and its devices. Nothing here starts CUDA until a device is asked for."""

import contextlib
import functools
import importlib
import os
import warnings
from typing import Any

from numbakern.base import options
from numbakern.base.errors import BackendWarning, DeviceError
from numbakern.base.locks import new_lock
from numbakern.runtime.device import Device
from numbakern.runtime.host import HostDevice
from numbakern.runtime.recording import refused

# It cannot be imported once the main thread has ended, and transfers and Numba's own imports may need it after that.
with contextlib.suppress(RuntimeError):
    importlib.import_module("concurrent.futures.thread")

HOST = HostDevice()
_devices: dict[tuple[str, int], Device] = {("numpy", 0): HOST}
_default: str | None = None
_lock = new_lock()


def backend() -> str:
    """The name of the back end that a call would use now, such as `"cuda"`.

    >>> with nk.options(backend="numpy"):
    ...     nk.backend()
    'numpy'
    """
    return options.current.get().backend or _default or _choose_default()


def _choose_default() -> str:
    """`NUMBAKERN_BACKEND` is read once, at the first call that needs it."""
    global _default
    with _lock:
        if _default is None:
            if asked := os.environ.get("NUMBAKERN_BACKEND"):
                options.check_backend("NUMBAKERN_BACKEND", asked)
                _default = asked
            elif reason := why_no_gpu():
                _default = "numpy"
                warnings.warn(f"numbakern is running on the CPU, with NumPy. {reason}", BackendWarning, stacklevel=2)
            else:
                _default = "cuda"
        return _default


@functools.cache
def _driver() -> Any:
    """Imported at its first use. An `import` statement in each call would cost a microsecond."""
    from numbakern.runtime.cuda import driver

    return driver


def why_no_gpu() -> str | None:
    """What keeps the `cuda` back end from running, with the remedy."""
    driver = _driver()
    if driver.forked:
        driver.start()  # raises: quietly computing on the CPU would hide the mistake
    try:
        driver.start()
    except DeviceError as error:
        return str(error)
    return None


def device(index: int | None = None) -> Device:
    """A device of the current back end: by default, the GPU that is current in this thread."""
    name = backend()
    if name == "cuda" and index is None:
        index = _driver().current_index()
    key = name, index or 0
    if key not in _devices:
        with _lock:
            if key not in _devices:
                _devices[key] = _open(*key)
    return _devices[key]


def device_count() -> int:
    """The number of devices that the current back end has."""
    device()  # which starts the driver
    return _driver().count() if backend() == "cuda" else 1


def install(stand_in: Device) -> None:
    """Make a device the only one of a private back end, which `options.override` can then name."""
    _devices[stand_in.backend, 0] = _devices[stand_in.backend, stand_in.index] = stand_in


def opened() -> list[Device]:
    """The devices of the current back end that this process has used."""
    name = backend()
    return [each for each in list(_devices.values()) if each.backend == name]


def _open(name: str, index: int) -> Device:
    if name == "cuda":
        from numbakern.runtime.cuda.device import CudaDevice

        return CudaDevice(index)
    if index:
        raise ValueError(f"device is {index}; expected 0, the only device of the {name} back end")
    # The emulator stands behind this layer's interface, so it is found by name.
    return importlib.import_module("numbakern.emulator.device").EmulatedDevice(name)


def synchronize() -> None:
    """Wait for all work on every GPU that numbakern has used, and raise any error that a kernel found.

    >>> y = nk.arange(3) + 1  # queued
    >>> nk.synchronize()  # done
    """
    if options.current.get().capture is not None:
        raise refused("The host cannot wait for the GPU", "Call nk.synchronize outside the function.")
    for each in opened():
        each.synchronize()
        each.status.check()


def release_memory() -> None:
    """Give pooled device and pinned memory that no array uses back to the driver, for other libraries to use.

    >>> x = nk.zeros(1000)
    >>> del x
    >>> nk.release_memory()
    """
    for each in opened():
        each.release_memory()

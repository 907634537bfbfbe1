"""Starting the CUDA driver, and turning its status codes into errors that have a remedy."""

import os
from typing import Any

from cuda.bindings import driver as cu

from numbakern.base.errors import DeviceError
from numbakern.base.hardware import Hardware

OLDEST_CAPABILITY = (7, 5)
OLDEST_DRIVER = 12000

_started = False
forked = False
"""Whether this process is the child of one that had started CUDA. Its handles are then dead."""

_NEWER_DRIVER = "The driver is too old for this CUDA toolchain: update it, or install numbakern with its `cu12` extra."
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_STUB_LIBRARY": "Only a stub of the NVIDIA driver was found. Install the driver.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver's library and its kernel module differ. Restart the machine.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some arrays, here or in other libraries, or work in smaller pieces.",
    "CUDA_ERROR_INVALID_IMAGE": _NEWER_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _NEWER_DRIVER,
    "CUDA_ERROR_INVALID_HANDLE": "Check that `stream` is alive, and belongs to the GPU that holds the arrays.",
    "CUDA_ERROR_NOT_INITIALIZED": "If this process was forked after CUDA had started, use the `spawn` start method.",
    **dict.fromkeys(
        (f"CUDA_ERROR_{name}" for name in ("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "LAUNCH_FAILED")),
        "A kernel faulted, and CUDA cannot go on in this process. The emulator or compute-sanitizer can find where.",
    ),
}


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        raise failure(result[0])
    return result[1] if len(result) == 2 else result[1:]


def failure(status: Any) -> DeviceError:
    return DeviceError(f"CUDA reported {status.name}. {_REMEDIES.get(status.name, 'Run `numbakern info`.')}")


def start() -> None:
    """Start the driver, or raise why that cannot be done."""
    global _started
    if forked:
        raise DeviceError(
            "CUDA was started before this process was forked, and cannot be used in it. Use multiprocessing's "
            "`spawn` or `forkserver` start method, or make no GPU call before the fork."
        )
    if _started:
        return
    try:
        result = cu.cuInit(0)
    except Exception as error:  # the bindings raise various types when the driver's library is missing
        raise DeviceError("The NVIDIA driver was not found. Install it to use a GPU.") from error
    checked(result)
    if version() < OLDEST_DRIVER:
        raise DeviceError(f"The NVIDIA driver supports CUDA {version() / 1000:.1f}. Update it to 525 or newer.")
    cards = [describe(index) for index in range(count())]
    if all(card.capability < OLDEST_CAPABILITY for card in cards):
        raise too_old(cards[0]) if cards else failure(cu.CUresult.CUDA_ERROR_NO_DEVICE)
    _started = True


def too_old(card: Hardware) -> DeviceError:
    major, minor = card.capability
    return DeviceError(f"The {card.name} has compute capability {major}.{minor}. Use a GPU with 7.5 or newer.")


def version() -> int:
    """The newest CUDA that the driver supports, as 1000 major + 10 minor."""
    return int(checked(cu.cuDriverGetVersion()))


def count() -> int:
    return int(checked(cu.cuDeviceGetCount()))


def current_index() -> int:
    """The GPU whose context is current in this thread, as PyTorch or CuPy may have set it, or else 0."""
    start()
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def index_of(name: str, address: int) -> int:
    """The GPU that holds an address."""
    start()
    status, index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError(f"{name} points at {address:#x}; expected memory of a GPU")
    return int(index)


def attribute(index: int, name: str) -> int:
    return int(checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), index)))


def describe(index: int) -> Hardware:
    return Hardware(
        name=checked(cu.cuDeviceGetName(256, index)).partition(b"\0")[0].decode().strip(),
        capability=(attribute(index, "COMPUTE_CAPABILITY_MAJOR"), attribute(index, "COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute(index, "MULTIPROCESSOR_COUNT"),
        shared_per_block=attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_multiprocessor=attribute(index, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        threads_per_multiprocessor=attribute(index, "MAX_THREADS_PER_MULTIPROCESSOR"),
        l2_bytes=attribute(index, "L2_CACHE_SIZE"),
        # The clock is in kHz, the width in bits, and data moves on both edges.
        bandwidth=attribute(index, "MEMORY_CLOCK_RATE") * 1e3 * attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 4,
        clock=attribute(index, "CLOCK_RATE") * 1e3,
    )


def _after_fork() -> None:
    global forked
    forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

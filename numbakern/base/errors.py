"""The library's own exceptions and warnings. Bad arguments raise plain `ValueError` or `TypeError`."""


class DeviceError(RuntimeError):
    """A fault of the machine: the GPU, its driver, its memory or the CUDA toolchain. The message has the remedy."""


class CompileError(TypeError):
    """Python that cannot be compiled. The message points at the line."""


class BackendWarning(RuntimeWarning):
    """No usable GPU was found, so the `numpy` back end runs instead."""


class LendingWarning(RuntimeWarning):
    """A NumPy function has no definition on `Array`, so NumPy runs it on the host."""

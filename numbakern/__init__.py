"""Fast GPU kernels for NumPy users, written in Python."""

from numbakern.base.dtypes import bfloat16
from numbakern.base.errors import BackendWarning, CompileError, DeviceError
from numbakern.base.options import options
from numbakern.base.version import __version__
from numbakern.call.capture import capture
from numbakern.call.creation import asarray, asnumpy, empty, full, zeros
from numbakern.call.explain import explain
from numbakern.gemm.dense.op import addmm, linear, matmul
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime.array import Array
from numbakern.runtime.backends import backend, release_memory, synchronize

__all__ = [
    "Array",
    "BackendWarning",
    "CompileError",
    "DeviceError",
    "QuantizedArray",
    "__version__",
    "addmm",
    "asarray",
    "asnumpy",
    "backend",
    "bfloat16",
    "capture",
    "empty",
    "explain",
    "full",
    "linear",
    "matmul",
    "options",
    "release_memory",
    "synchronize",
    "zeros",
]

"""Compile kernels with the installed wheel and its toolchain, and run them on the emulator.

Usage: python compile_check.py CUDA_EXTRA OLDEST_NUMPY
"""

import math
import re
import sys
import tempfile
import warnings
from importlib.metadata import version

import numpy as np

import numbakern as nk

extra, oldest = sys.argv[1:]
if np.lib.NumpyVersion(np.__version__) < oldest:
    raise SystemExit(f"NumPy is {np.__version__}; expected {oldest} or newer")

warnings.filterwarnings("error", "ptxas")  # an extra must bring an assembler that is new enough
ones = np.ones((64, 64), np.float16)
with nk.options(backend="emulator:sm_90", kernel="wgmma"):
    np.testing.assert_array_equal(nk.matmul(ones, ones.T), 64)
    release = re.findall(r"release (\d+)\.", nk.explain(nk.matmul, ones, ones.T).ptx)[0]
with nk.options(backend="emulator:sm_75"):
    np.testing.assert_array_equal(nk.elementwise(lambda x: 2 * x + 1)(ones), 3)
with nk.options(backend="numpy"), tempfile.TemporaryDirectory() as folder:
    np.testing.assert_allclose(nk.elementwise(lambda x: math.exp(x))(ones.astype(np.float32)), math.e, rtol=1e-6)
    nk.save_quantized(f"{folder}/ones", {"ones": nk.quantize(ones, "mxfp4")})
    np.testing.assert_array_equal(nk.dequantize(nk.load_quantized(f"{folder}/ones")["ones"]), 1)
if f"cu{release}" != extra:
    raise SystemExit(f"CUDA {release} compiled the kernels; expected {extra}")
packages = ("numpy", "numba", "cuda-toolkit", "cuda-bindings", "cuda-core", "cuda-pathfinder")
print(
    f"Kernels compile and run under Python {sys.version.split()[0]}", *(f"{x} {version(x)}" for x in packages), sep=", "
)

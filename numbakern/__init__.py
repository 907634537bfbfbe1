"""Fast GPU kernels for NumPy users, written in Python."""

import importlib as _importlib
import typing as _typing

from numbakern import random
from numbakern.arrays import indexing as _indexing  # noqa: F401 (it registers methods)
from numbakern.arrays.gathers import take, take_along_axis
from numbakern.arrays.joining import concatenate
from numbakern.arrays.operators import where
from numbakern.arrays.ranges import arange, eye, linspace
from numbakern.arrays.reductions.op import argmax, argmin, max, mean, min, sum
from numbakern.arrays.scatter.op import segment_sum
from numbakern.arrays.sort.op import argsort, sort
from numbakern.arrays.topk.op import topk
from numbakern.attention.append_kv.op import append_kv
from numbakern.attention.mla.op import mla_attention
from numbakern.attention.op import paged_attention, scaled_dot_product_attention, varlen_attention
from numbakern.attention.rope.op import rope
from numbakern.autodiff.vjp import vjp
from numbakern.base.dtypes import bfloat16
from numbakern.base.errors import BackendWarning, CompileError, DeviceError, LendingWarning
from numbakern.base.options import options
from numbakern.base.version import __version__
from numbakern.call.capture import capture
from numbakern.call.creation import asarray, asnumpy, empty, full, ones, zeros
from numbakern.call.explain import explain
from numbakern.checkpoints.folder import load_checkpoint
from numbakern.checkpoints.gguf_file import load_gguf
from numbakern.gemm.dense.op import addmm, linear, matmul
from numbakern.gemm.einsum.op import einsum
from numbakern.gemm.grouped.op import grouped_linear, moe, route
from numbakern.gemm.pairwise.nearest_op import nearest
from numbakern.gemm.pairwise.op import cdist, kernel_sum
from numbakern.gemm.quantized.op import bitlinear, rms_norm_linear
from numbakern.inline.cpp_kernels import cuda_kernel
from numbakern.inline.launchers import kernel, parallel_for
from numbakern.inline.user_elementwise import elementwise
from numbakern.nn.activations.op import gelu, gelu_and_mul, relu, silu, silu_and_mul
from numbakern.nn.norm_softmax.op import layer_norm, log_softmax, normalize, rms_norm, softmax
from numbakern.nn.sampling.op import sample
from numbakern.quantization import rows as _rows  # noqa: F401 (it gives QuantizedArray its indexing)
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.files import load_quantized, save_quantized
from numbakern.quantization.op import dequantize, quantize
from numbakern.runtime.array import Array
from numbakern.runtime.backends import backend, release_memory, synchronize
from numbakern.scans.causal_conv1d.op import causal_conv1d
from numbakern.scans.linear_attention.op import gated_delta_rule, linear_attention, mamba2_scan, mamba3_scan, rwkv7
from numbakern.scans.prefix.op import associative_scan, cummax, cummin, cumprod, cumsum, linear_recurrence, logcumsumexp
from numbakern.scans.selective_scan.op import mamba1_scan
from numbakern.scans.wide_keys.op import dense_causal_attention, recurrent_attention, rwkv8

__all__ = [
    "Array",
    "BackendWarning",
    "CompileError",
    "DeviceError",
    "LendingWarning",
    "QuantizedArray",
    "__version__",
    "addmm",
    "append_kv",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asnumpy",
    "associative_scan",
    "backend",
    "bfloat16",
    "bitlinear",
    "capture",
    "causal_conv1d",
    "cdist",
    "concatenate",
    "cuda_kernel",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "dense_causal_attention",
    "dequantize",
    "einsum",
    "elementwise",
    "empty",
    "explain",
    "eye",
    "full",
    "gated_delta_rule",
    "gelu",
    "gelu_and_mul",
    "grouped_linear",
    "kernel",
    "kernel_sum",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_recurrence",
    "linspace",
    "load_checkpoint",
    "load_gguf",
    "load_quantized",
    "log_softmax",
    "logcumsumexp",
    "mamba1_scan",
    "mamba2_scan",
    "mamba3_scan",
    "matmul",
    "max",
    "mean",
    "min",
    "mla_attention",
    "moe",
    "nearest",
    "normalize",
    "ones",
    "options",
    "paged_attention",
    "parallel_for",
    "quantize",
    "random",
    "recurrent_attention",
    "release_memory",
    "relu",
    "rms_norm",
    "rms_norm_linear",
    "rope",
    "route",
    "rwkv7",
    "rwkv8",
    "sample",
    "save_quantized",
    "scaled_dot_product_attention",
    "segment_sum",
    "silu",
    "silu_and_mul",
    "softmax",
    "sort",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "topk",
    "varlen_attention",
    "vjp",
    "where",
    "zeros",
]

_importlib.import_module("numbakern.pickles").install()

if _typing.TYPE_CHECKING:
    from numbakern import array_api as array_api
    from numbakern import bench as bench
else:

    def __getattr__(name: str) -> object:
        """These packages are imported at their first use."""
        if name in ("array_api", "bench"):
            return _importlib.import_module(f"numbakern.{name}")
        raise AttributeError(f"module 'numbakern' has no attribute {name!r}")

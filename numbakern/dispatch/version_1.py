"""From the names in tuned tables of version 1, which were those of numbakern 0.1's code, to stable ids.

This map is frozen: both of its sides are names in stored files, so no rename of the code touches it.
"""

from collections.abc import Mapping
from typing import Any

_PROBLEMS = {
    "arrays.reductions.plans.Problem": "reduction",
    "attention.backward.problem.Problem": "attention_backward",
    "attention.flash.problem.Problem": "attention",
    "gemm.dense.problem.Problem": "gemm",
    "gemm.quantized.problem.Problem": "quantized_gemm",
    "nn.rows.backward.plans.Problem": "norm_backward",
    "nn.rows.plans.Problem": "norm",
    "quantization.plans.Problem": "quantize",
    "scans.adjoint.problem.Problem": "linear_attention_backward",
    "scans.convolution.backward.plans.GradientProblem": "causal_conv1d_backward",
    "scans.convolution.plans.Problem": "causal_conv1d",
    "scans.prefix.plans.Problem": "prefix_scan",
    "scans.recurrent.problem.Problem": "linear_attention",
    "scans.selective.backward.plans.GradientProblem": "selective_scan_backward",
    "scans.selective.plans.Problem": "selective_scan",
    "scans.wide.backward.plans.problem.GradientProblem": "wide_keys_backward",
    "scans.wide.plans.problem.Problem": "wide_keys",
}

_HEAD_DIMS = {"depth": "head_dim", "width": "head_dim_v"}
_PROBLEM_FIELDS = {"attention": _HEAD_DIMS, "attention_backward": _HEAD_DIMS, "gemm": {"finish": "epilogue"}}
_CONFIG_FIELDS = {"attention": {"keys": "block_n"}, "gemm": {"depth": "block_k", "resident": "blocks_per_sm"}}


def problem_id(name: str, kernel: str) -> str:
    """Version 1 has one name for quantizing and dequantizing, which only the kernel tells apart."""
    found = _PROBLEMS.get(name, name)
    return "dequantize" if (found, kernel) == ("quantize", "decode") else found


def problem_fields(problem: str, fields: dict[str, Any]) -> dict[str, Any]:
    return _renamed(fields, _PROBLEM_FIELDS.get(problem, {}))


def config_fields(problem: str, fields: dict[str, Any]) -> dict[str, Any]:
    return _renamed(fields, _CONFIG_FIELDS.get(problem, {}))


def _renamed(fields: dict[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    return {".".join(ids.get(part, part) for part in name.split(".")): value for name, value in fields.items()}

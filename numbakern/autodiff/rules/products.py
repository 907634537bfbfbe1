"""Gradients of the matrix products, which are more products."""

from typing import Any

from numbakern.autodiff.rule import Backward, Rule
from numbakern.gemm.dense.op import matmul


def _matmul(step: Backward) -> dict[str, Any]:
    a, b, precision = (step.arguments[name] for name in ("a", "b", "precision"))
    return {
        "a": matmul(step.cotangent, b.mT, precision=precision),
        "b": matmul(a.mT, step.cotangent, precision=precision),
    }


RULES = (Rule(matmul, ("a", "b"), _matmul),)

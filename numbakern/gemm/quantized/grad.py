"""The gradient of `bitlinear`: that of `linear` at the quantized operands."""

from numbakern.gemm.dense.grad import linear_backward, linear_rule
from numbakern.gemm.quantized.op import bitlinear

RULES = (linear_rule(bitlinear, lambda step: linear_backward(step, ("int8", step.arguments["weight_format"]))),)

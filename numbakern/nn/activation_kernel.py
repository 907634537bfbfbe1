"""The activations as elementwise kernels."""

from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import device
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.tiles.activations import activation_function


def build(config: Any) -> Any:
    name, gated = config.operation
    function = activation_function(name, dtypes.computed_as(config.results[0]))
    return elementwise_kernel(config, device(lambda gate, value: function(gate) * value) if gated else function)

"""The kernel of `@nk.elementwise`."""

from typing import Any

from numbakern.base.functions import Signature
from numbakern.compiler.user.gpu import device_function
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig


def build(config: ElementwiseConfig) -> Any:
    assert isinstance(config.operation, Signature)
    return elementwise_kernel(config, device_function(config.operation))

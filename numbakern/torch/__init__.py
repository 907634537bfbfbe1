"""Every op for PyTorch: tensors in and out, with autograd and `torch.compile`. See docs/torch.md."""

import typing as _typing

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"numbakern.torch needs PyTorch ({error}): pip install torch", name=error.name) from error

from numbakern.torch.backward import set_deterministic
from numbakern.torch.library import FUNCTIONS as _FUNCTIONS
from numbakern.torch.modules import Linear
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.transformers_attention import register_with_transformers

globals().update(_FUNCTIONS)

__all__ = ["Linear", "QuantizedTensor", "register_with_transformers", "set_deterministic"]
__all__ += list(_FUNCTIONS)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...

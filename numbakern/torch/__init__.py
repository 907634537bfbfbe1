"""Every op for PyTorch: tensors in and out, with autograd and `torch.compile`. See docs/torch.md."""

import typing as _typing

from numbakern.call.declaration import DECLARED as _DECLARED

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"numbakern.torch needs PyTorch ({error}): pip install torch", name=error.name) from error

from numbakern.torch.backward import set_deterministic
from numbakern.torch.library import define as _define
from numbakern.torch.modules import Linear
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.transformers_attention import register_with_transformers

globals().update({op.__name__: _define(op) for op in _DECLARED})

__all__ = ["Linear", "QuantizedTensor", "register_with_transformers", "set_deterministic"]
__all__ += [op.__name__ for op in _DECLARED]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...

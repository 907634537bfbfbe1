"""`QuantizedTensor`: a `QuantizedArray` in a form that PyTorch can trace."""

from typing import Any, NamedTuple

import torch

from numbakern.quantization.array import QuantizedArray
from numbakern.torch.memory import from_host


class QuantizedTensor(NamedTuple):
    """What `quantize` returns, and `linear`, `bitlinear` and `dequantize` take. The fields are `QuantizedArray`'s."""

    format: str
    shape: tuple[int, ...]
    codes: Any
    scales: Any
    zeros: Any = None
    global_scale: Any = None
    high_codes: Any = None
    block_scales: Any = None
    group_size: Any = None

    @classmethod
    def from_array(cls, q: QuantizedArray, device: Any = "cuda") -> "QuantizedTensor":
        """A copy of `q`, such as one from `nk.load_quantized`, on a PyTorch device."""
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"q is {type(q).__name__}; expected a QuantizedArray")
        parts = [None if part is None else from_host(part.copy()).to(device) for part in q.to_host()._parts]
        return cls._make((q.format, q.shape, *parts, q.group_size))

    def to(self, device: Any) -> "QuantizedTensor":
        """The same parts on another device."""
        fields: list[Any] = list(self)
        return QuantizedTensor(*(field.to(device) if isinstance(field, torch.Tensor) else field for field in fields))

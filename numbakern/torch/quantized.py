"""`QuantizedTensor`: a `QuantizedArray` in a form that PyTorch can trace."""

from typing import Any, NamedTuple

import torch

from numbakern.quantization.array import QuantizedArray
from numbakern.torch.memory import from_host


class QuantizedTensor(NamedTuple):
    """What `quantize` returns, and `dequantize` and the products take. The fields are `QuantizedArray`'s."""

    format: str
    shape: tuple[int, ...]
    codes: Any
    scales: Any
    zeros: Any = None
    global_scale: Any = None
    high_codes: Any = None
    block_scales: Any = None
    group_size: Any = None
    column_order: Any = None

    @classmethod
    def from_array(cls, q: QuantizedArray, device: Any = "cuda") -> "QuantizedTensor":
        """A copy of `q`, such as one from `nk.load_quantized`, on a PyTorch device."""
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"q is {type(q).__name__}; expected a QuantizedArray")
        *parts, order = (None if part is None else from_host(part.copy()) for part in q.to_host()._arrays)
        return cls._make((q.format, q.shape, *parts, q.group_size, order)).to(device)

    def to(self, device: Any, dtype: None = None, *, non_blocking: bool = False) -> "QuantizedTensor":
        """The same parts on another device. The format fixes their dtypes, so a dtype is an error."""
        if dtype is not None:
            raise TypeError(f"dtype is {dtype!r}; expected None for a QuantizedTensor. dequantize gives its values")
        place = _as_device(device)
        fields: list[Any] = list(self)
        fields = [x.to(place, non_blocking=non_blocking) if isinstance(x, torch.Tensor) else x for x in fields]
        return QuantizedTensor(*fields)


def _as_device(device: Any) -> Any:
    """`Tensor.to` would take a dtype, a Python type or another tensor in its place, and cast the codes."""
    if isinstance(device, bool) or not isinstance(device, (str, int, torch.device)):
        given = "a tensor" if isinstance(device, torch.Tensor) else repr(device)
        raise TypeError(
            f"device is {given}; expected a device. A QuantizedTensor is not cast: dequantize gives its values"
        )
    return device

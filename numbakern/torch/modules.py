"""`Linear`: a module around `linear`, whose weight may be quantized."""

import json
from typing import Any

import torch

from numbakern.base.dtypes import INT32
from numbakern.call.view import Spec
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import format_named
from numbakern.quantization.scheme import Parts, scheme_for
from numbakern.torch.library import FUNCTIONS
from numbakern.torch.memory import TORCH_DTYPES
from numbakern.torch.quantized import QuantizedTensor

_PARTS = (*Parts._fields, "column_order")
_SCHEME = "weight_scheme"
_linear, _quantize = FUNCTIONS["linear"], FUNCTIONS["quantize"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on our kernels. Its weight may be quantized: see `from_weight` and `quantize_`.

    Then `weight` is None, and `quantized` gives the `QuantizedTensor`. Its parts are buffers of bytes, so `.to` and
    `.half` move them but never cast them. `load_state_dict` takes the format of what it loads.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._described: tuple[str, Any] | None = None
        self._layouts: dict[str, tuple[Any, tuple[int, ...]]] = {}

    @classmethod
    def from_weight(cls, weight: Any, bias: Any = None, device: Any = None) -> "Linear":
        """A layer around an (outputs, inputs) tensor, `QuantizedTensor` or `QuantizedArray`, and perhaps a bias.

        Tensors are shared. They stay where they are unless `device` is given, and an array goes to the CPU.
        """
        if isinstance(weight, QuantizedArray):
            weight = QuantizedTensor.from_array(weight, "cpu")
        if not isinstance(weight, torch.Tensor | QuantizedTensor):
            raise TypeError(f"weight is {type(weight).__name__}; expected a tensor, or a quantized tensor or array")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (outputs, inputs)")
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        if isinstance(weight, QuantizedTensor):
            layer._hold(weight)
        else:
            layer.weight = _as_parameter(weight)
        layer.bias = None if bias is None else _as_parameter(bias)
        return layer if device is None else layer.to(device)

    def quantize_(self, format: str, **settings: Any) -> "Linear":
        """Replace the dense weight by `quantize(weight, format, **settings)`."""
        if self.weight is None:
            raise ValueError(f"the layer is {self}; expected one whose weight is still dense")
        self._hold(_quantize(self.weight.detach(), format, **settings))
        return self

    @property
    def quantized(self) -> QuantizedTensor | None:
        if self._described is None:
            return None
        parts = {
            name: self._buffers[f"weight_{name}"].view(dtype).view(shape)
            for name, (dtype, shape) in self._layouts.items()
        }
        format, group_size = self._described
        return QuantizedTensor(format, (self.out_features, self.in_features), group_size=group_size, **parts)

    def forward(self, x: Any) -> Any:
        return _linear(x, self.quantized if self.weight is None else self.weight, self.bias)

    def extra_repr(self) -> str:
        return super().extra_repr() + (
            ", format={!r}, group_size={!r}".format(*self._described) if self._described else ""
        )

    def _hold(self, q: QuantizedTensor) -> None:
        parts = {name: part for name in _PARTS if (part := getattr(q, name)) is not None}
        for name in self._layouts:
            delattr(self, f"weight_{name}")
        self.weight, self._described = None, (q.format, q.group_size)
        self._layouts = {name: (part.dtype, tuple(part.shape)) for name, part in parts.items()}
        for name, part in parts.items():
            self.register_buffer(f"weight_{name}", part.contiguous().view(-1).view(torch.uint8))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The scheme is a tensor too, of JSON's bytes, since safetensors holds nothing else."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._described:
            text = json.dumps({"format": self._described[0], "group_size": self._described[1]})
            destination[prefix + _SCHEME] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if prefix + _SCHEME in state:
            self._make_room(json.loads(bytes(state.pop(prefix + _SCHEME).tolist())), state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def _make_room(self, described: dict[str, Any], state: Any, prefix: str) -> None:
        """The weight is given up only once the state is known to fit."""
        format = format_named(described["format"], f"{prefix}weight_zeros" not in state)
        scheme = scheme_for(format, (self.out_features, self.in_features), described["group_size"], f"{prefix}weight")
        order = Spec((self.in_features,), INT32) if f"{prefix}weight_column_order" in state else None
        place = (self.weight_codes if self.weight is None else self.weight).device
        specs = {name: spec for name, spec in zip(_PARTS, (*scheme.specs, order), strict=True) if spec}
        parts = {
            name: torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=place) for name, (shape, dtype) in specs.items()
        }
        for name, part in parts.items():
            stored = state.get(f"{prefix}weight_{name}")
            if stored is None or (stored.dtype, stored.shape) != (torch.uint8, (part.nbytes,)):
                raise ValueError(
                    f"{prefix}weight_{name} is missing or does not fit; expected {part.nbytes} bytes for {scheme}"
                )
        if (scheme.format.name, scheme.group_size) != self._described or parts.keys() != self._layouts.keys():
            self._hold(QuantizedTensor(format.name, scheme.shape, group_size=scheme.group_size, **parts))


def _as_parameter(tensor: Any) -> Any:
    return tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(torch.as_tensor(tensor))

"""Which of a checkpoint's tensors make up each quantized layer, and what they mean, for each tool that writes them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.dtypes import FLOATS, FP8_E4M3, FP8_E5M2, INT8, UINT8, require_dtype
from numbakern.base.integers import ceil_div
from numbakern.quantization import gptq
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import E8M0, GroupSize

Arrays = Mapping[str, Any]
Settings = Mapping[str, Any]

_BYTE_FORMATS = {FP8_E4M3: "fp8_e4m3", FP8_E5M2: "fp8_e5m2", INT8: "int8"}
_PACKED = (".qweight", ".weight_packed", ".weight_scale_inv", "_proj_blocks")
"""A tensor whose name ends so means nothing without its scheme."""
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    *("mixed-precision", "dense", None),
)


class Layer(NamedTuple):
    """One entry of the result, not yet read."""

    sources: tuple[str, ...]
    build: Callable[[], Any]


def find(arrays: Arrays, settings: Any) -> dict[str, Layer]:
    """The result's entries, in the files' order. `settings` is the config's `quantization_config`, or None."""
    if settings is not None and not isinstance(settings, dict):
        raise ValueError(f"quantization_config is {settings!r:.200}; expected a JSON object")
    method = settings.get("quant_method") if settings else None
    if settings and method not in _METHODS:
        raise ValueError(f"its quant_method is {method!r}; expected one of {', '.join(_METHODS)}")
    quantized = dict(_METHODS[method](arrays, settings)) if settings else {}
    owners, found = {source: name for name, layer in quantized.items() for source in layer.sources}, {}
    for name, array in arrays.items():
        if name in owners:
            found[owners[name]] = quantized[owners[name]]
        elif name.endswith(_PACKED) or name in quantized:
            raise ValueError(
                f"the tensor {name} is part of a quantized layer that its quantization_config does not explain"
            )
        else:
            found[name] = Layer((name,), array.copy)
    return found


def _layers(
    arrays: Arrays, build: Callable[..., Any], needed: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Iterator[tuple[str, Layer]]:
    """Each layer that has a tensor with the first of these endings. `build` gets the arrays in order, or None."""
    for layer in [name.removesuffix(needed[0]) for name in arrays if name.endswith(needed[0])]:
        if missing := [layer + ending for ending in needed if layer + ending not in arrays]:
            raise ValueError(f"the tensor {missing[0]} is missing; expected it beside {layer + needed[0]}")
        names = [layer + ending for ending in (*needed, *optional)]
        sources = tuple(name for name in names if name in arrays)
        yield f"{layer}.weight", Layer(sources, functools.partial(build, *map(arrays.get, names)))


def _require(what: str, value: Any, known: tuple[Any, ...]) -> None:
    if value not in known:
        raise ValueError(f"its {what} is {value!r}; expected one of {', '.join(str(each) for each in known if each)}")


def _gptq(arrays: Arrays, settings: Settings) -> Iterator[tuple[str, Layer]]:
    """Each layer may have its own bits and group, so they are read off its shapes."""
    format = (
        "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or settings.get("format")
    )
    _require("checkpoint_format", format, ("gptq", "gptq_v2", None))

    def build(qweight: Any, qzeros: Any, scales: Any, g_idx: Any) -> QuantizedArray:
        bits = 32 * qzeros.shape[-1] // max(scales.shape[-1], 1) if qzeros.ndim == scales.ndim == 2 else 4
        stated = None if settings.get("dynamic") else settings.get("group_size")
        return QuantizedArray.from_gptq(
            qweight, qzeros, scales, g_idx, bits=bits, group_size=stated, checkpoint_format=format or "gptq"
        )

    return _layers(arrays, build, (".qweight", ".qzeros", ".scales"), (".g_idx",))


def _awq(arrays: Arrays, settings: Settings) -> Iterator[tuple[str, Layer]]:
    _require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), ("gemm",))
    _require("bits", settings.get("bits", settings.get("w_bit", 4)), (4,))
    build = functools.partial(
        QuantizedArray.from_awq, group_size=settings.get("group_size", settings.get("q_group_size"))
    )
    return _layers(arrays, build, (".qweight", ".qzeros", ".scales"))


def _fp8(arrays: Arrays, settings: Settings) -> Iterator[tuple[str, Layer]]:
    """`weight_scale_inv` multiplies the codes, in spite of its name."""
    return _byte_layers(arrays, [settings.get("weight_block_size")])


def _mxfp4(arrays: Arrays, settings: Settings) -> Iterator[tuple[str, Layer]]:
    def build(blocks: Any, scales: Any) -> QuantizedArray:
        if blocks.ndim < 2:
            raise ValueError(f"the blocks have shape {blocks.shape}; expected (..., groups, 16)")
        return _fp4(blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1]), scales, None)

    return _layers(arrays, build, ("_blocks", "_scales"))


def _compressed_tensors(arrays: Arrays, settings: Settings) -> Iterator[tuple[str, Layer]]:
    groups = [each for each in (settings.get("config_groups") or {}).values() if isinstance(each, dict)]
    for each in (settings, *groups):
        _require("format", each.get("format"), _COMPRESSED_FORMATS)
    _require("sparsity format", (settings.get("sparsity_config") or {}).get("format"), ("dense", None))
    if settings.get("transform_config"):
        raise ValueError("it has a transform_config, whose rotations its weights depend on; expected none")
    weights = [each.get("weights") or {} for each in groups]
    blocks = [each.get("block_structure") or (each.get("group_size") and (1, each["group_size"])) for each in weights]

    def build(packed: Any, scales: Any, shape: Any, zeros: Any, g_idx: Any, global_scale: Any) -> QuantizedArray:
        if packed.dtype == UINT8:
            return _fp4(packed, scales, global_scale)
        if shape is None or shape.size != 2:
            raise ValueError("weight_shape is missing or is not a matrix's")
        words, (n, k) = gptq.as_words("weight_packed", packed), shape.ravel().tolist()
        stated = [each.get("num_bits") for each in weights]
        fitting = {bits for bits in range(1, 9) if bits in stated and words.shape == (n, ceil_div(k * bits, 32))}
        if len(fitting) != 1:
            raise ValueError(f"weight_packed has shape {words.shape}, which fits no one num_bits for {n} by {k}")
        bits, (scales, group) = fitting.pop(), _grouped((n, k), scales, blocks)
        order = None if g_idx is None or (g_idx == -1).all() else gptq.grouping(k, scales.shape[-1], None, g_idx)[1]
        if zeros is None or zeros.dtype == INT8:
            zeros = np.broadcast_to(0 if zeros is None else zeros.astype(int), scales.shape) + 2 ** (bits - 1)
        elif (zeros := gptq.as_words("weight_zero_point", zeros)).shape == (ceil_div(n * bits, 32), scales.shape[-1]):
            zeros = gptq.fields(zeros, np.arange(n), bits)
        plain = bits in (4, 8) and order is None
        codes = words.copy() if plain else gptq.repacked(words.T, k, bits, order)
        return QuantizedArray._assemble(*gptq.integer_weight(codes, k, bits, scales, zeros, group, order))

    optional = ".weight_shape", ".weight_zero_point", ".weight_g_idx", ".weight_global_scale"
    yield from _layers(arrays, build, (".weight_packed", ".weight_scale"), optional)
    yield from _byte_layers(arrays, blocks)


def _byte_layers(arrays: Arrays, blocks: list[Any]) -> Iterator[tuple[str, Layer]]:
    """Weights that are stored as int8 or fp8 under their own names, with scales beside them."""

    def build(codes: Any, scales: Any, zeros: Any) -> QuantizedArray:
        scales, group = _grouped(codes.shape, scales.view(E8M0) if scales.dtype == UINT8 else scales, blocks)
        if codes.dtype == INT8 and zeros is not None:
            zeros = zeros.astype(int).reshape(scales.shape) + 128
            return QuantizedArray._assemble(
                *gptq.integer_weight(codes ^ -128, codes.shape[-1], 8, scales, zeros, group)
            )
        return QuantizedArray(_BYTE_FORMATS[codes.dtype], codes.shape, codes.copy(), scales, group_size=group)

    for name, codes in arrays.items():
        scale = next((name + ending for ending in ("_scale_inv", "_scale") if name + ending in arrays), None)
        if scale and codes.dtype in _BYTE_FORMATS:
            if f"{name}_g_idx" in arrays:
                raise ValueError(f"{name} has an activation order; expected that only with packed integers")
            names = name, scale, f"{name}_zero_point"
            layer = Layer(tuple(filter(arrays.__contains__, names)), functools.partial(build, *map(arrays.get, names)))
            yield f"{name.removesuffix('.weight')}.weight", layer


def _grouped(shape: tuple[int, ...], scales: Any, blocks: list[Any]) -> tuple[Any, GroupSize]:
    """The scales as float32, and the group that they are for. `blocks` are those that the config states, or None."""
    require_dtype("the scales", scales.dtype, (*FLOATS, E8M0))
    scales = scales.astype(np.float32)
    if scales.size == 1:
        return scales.reshape((1,) * len(shape)), "tensor"
    scales = scales[..., None] if scales.shape == shape[:-1] else scales
    if scales.ndim != len(shape) or len(shape) < 2:
        raise ValueError(f"the scales have shape {scales.shape}; expected one for each group of {shape}")
    by_row, stated = scales.shape[-2] == shape[-2], [block for block in blocks if block]
    width = gptq.group_length(shape[-1], scales.shape[-1], [block[1] for block in stated])
    if by_row:
        return scales, "row" if scales.shape[-1] == 1 else width
    return scales, (gptq.group_length(shape[-2], scales.shape[-2], [block[0] for block in stated]), width)


def _fp4(codes: Any, scales: Any, global_scale: Any) -> QuantizedArray:
    """compressed-tensors divides by its global scale, where ours multiplies."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if scales.dtype in (UINT8, E8M0):
        return QuantizedArray("mxfp4", shape, codes.copy(), scales.view(E8M0).copy())
    factor = np.float32(1) / np.asarray(1 if global_scale is None else global_scale, np.float32).reshape(shape[:-2])
    return QuantizedArray("nvfp4", shape, codes.copy(), scales.copy(), global_scale=np.asarray(factor))


_METHODS: dict[Any, Callable[[Arrays, Settings], Iterator[tuple[str, Layer]]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
}

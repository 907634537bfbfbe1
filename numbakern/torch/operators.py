"""Defining an operator of `torch.ops.numbakern`, and running one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.base import options
from numbakern.torch.memory import place_of
from numbakern.torch.observers import unobserved
from numbakern.torch.replays import replayed
from numbakern.torch.results import Work

LIBRARY = torch.library.Library("numbakern", "DEF")


def define(schema: str, real: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, real, key)
    for key in ("Conjugate", "Negative", "ZeroTensor"):  # `run` resolves these: PyTorch skips a list that may hold None
        LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(f"numbakern::{name}", traced, lib=LIBRARY)
    return getattr(torch.ops.numbakern, name).default


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An operator that a graph replaces by the calls of `function`, which sees the tensors that are being traced."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.numbakern, name).default


def directly(work: Work, tensors: Sequence[Any], *settings: Any) -> list[Any] | None:
    """The results of `run` with no trip through the dispatcher, or None if the operator must be called."""
    return replayed(work, tensors, settings) if unobserved() else None


def _materialized(tensor: Any) -> Any:
    """A tensor whose memory holds its values. A lazy conjugate or negative's does not, and a lazy zero has none."""
    if tensor is None or not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return plain.zero_() if tensor._is_zerotensor() else plain.copy_(tensor)


def run(work: Work, tensors: Sequence[Any], *settings: Any, updated: int = 0) -> list[Any]:
    """`work` changes the first `updated` tensors in place."""
    if (results := replayed(work, tensors, settings, updated)) is not None:
        return results
    place = place_of(tensors)
    plain = [_materialized(tensor) for tensor in tensors]
    token = options.current.set(place.options(place.begin(tensors, updated)))
    try:
        arrays = work([None if tensor is None else place.array(tensor) for tensor in plain], *settings)
    finally:
        options.current.reset(token)
    for index in range(updated):
        if plain[index] is not tensors[index]:
            tensors[index].copy_(plain[index])
    return [place.tensor(array) for array in arrays]

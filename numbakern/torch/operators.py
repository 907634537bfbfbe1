"""Defining an operator of `torch.ops.numbakern`, and running one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.base import options
from numbakern.torch.memory import place_of
from numbakern.torch.results import Work

LIBRARY = torch.library.Library("numbakern", "DEF")


def define(schema: str, real: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, real, key)
    torch.library.register_fake(f"numbakern::{name}", traced, lib=LIBRARY)
    return getattr(torch.ops.numbakern, name).default


def run(work: Work, tensors: Sequence[Any]) -> list[Any]:
    place = place_of([tensor for tensor in tensors if tensor is not None])
    token = options.current.set(place.options())
    try:
        arrays = work([None if tensor is None else place.array(tensor) for tensor in tensors])
    finally:
        options.current.reset(token)
    return [place.tensor(array) for array in arrays]

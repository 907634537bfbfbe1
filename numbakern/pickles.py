"""Keeping pickles valid while files move.

A pickle names a function or a class by its module. So whatever users can pickle gives a module that never moves as its
own. Pickles from the first release hold the files' names of that time, and this module answers for those that are gone.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import numbakern
from numbakern.arrays.topk.op import TopK
from numbakern.gemm.pairwise.nearest_op import Neighbours
from numbakern.scans.linear_attention.op import Mamba3State
from numbakern.scans.wide_keys.op import Rwkv8State

_RESULTS = {kind.__name__: kind for kind in (TopK, Neighbours, Mamba3State, Rwkv8State)}

_FIRST_RELEASE = {
    "attention.append.op": "append_kv",
    "attention.flash.op": "paged_attention scaled_dot_product_attention varlen_attention",
    "bench.axes": "powers_of_two",
    "nn.activations": "gelu gelu_and_mul relu silu silu_and_mul",
    "nn.rows.op": "layer_norm log_softmax normalize rms_norm softmax",
    "scans.chunked.op": "linear_attention mamba2_scan mamba3_scan",
    "scans.chunked.reference": "Mamba3State",
    "scans.convolution.op": "causal_conv1d",
    "scans.delta.op": "gated_delta_rule rwkv7",
    "scans.selective.op": "mamba1_scan",
    "scans.wide.op": "dense_causal_attention recurrent_attention rwkv8",
    "scans.wide.reference": "Rwkv8State",
}
"""The public names that have left each module."""


def _restore_names(module: ModuleType) -> None:
    path = module.__name__.removeprefix("numbakern.")
    home = importlib.import_module("numbakern.bench") if path.startswith("bench.") else numbakern
    for name in _FIRST_RELEASE.get(path, "").split():
        setattr(module, name, _RESULTS.get(name) or getattr(home, name))


class _Importer:
    """Python asks it last, so only for modules that do not exist."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        wanted = any(f"numbakern.{old}.".startswith(f"{name}.") for old in _FIRST_RELEASE)
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if wanted else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _restore_names(module)


def install() -> None:
    for kind in _RESULTS.values():
        kind.__module__ = __name__
    for value in map(vars(numbakern).get, numbakern.__all__):
        if isinstance(value, FunctionType):
            value.__module__ = "numbakern"
    for old in _FIRST_RELEASE:
        if module := sys.modules.get(f"numbakern.{old}"):
            _restore_names(module)
    sys.meta_path.append(_Importer())

"""Lending: a NumPy function that has no definition on `Array` runs in another library."""

import warnings
from typing import Any

import numpy as np

from numbakern.base import options
from numbakern.base.errors import LendingWarning
from numbakern.call.creation import asarray, asnumpy
from numbakern.runtime.array import Array
from numbakern.runtime.recording import refused

warned: set[str] = set()


def _map(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [_map(function, value) for value in tree]
        return tree._make(branches) if hasattr(tree, "_make") else type(tree)(branches)
    return function(tree)


def lend(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)` on the host, with `Array`s for results."""
    if options.current.get().capture is not None:
        raise refused(f"{name} cannot be lent to another library", "Call it outside the function.")
    if name not in warned:
        warnings.warn(f"{name} runs in NumPy on the host. Install CuPy to keep it on the GPU.", LendingWarning, 4)
        warned.add(name)

    def lent(x: Any) -> Any:
        if isinstance(x, Array):
            x = asnumpy(x)
            x.flags.writeable = False
        return x

    results = function(*_map(lent, args), **_map(lent, kwargs))
    return _map(lambda x: asarray(x) if isinstance(x, np.ndarray | np.generic) else x, results)

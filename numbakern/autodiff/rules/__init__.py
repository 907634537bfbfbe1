"""The rule of each op that has a gradient. Each module of this package lists its own in `RULES`."""

import functools
import importlib
import pkgutil
from typing import Any

from numbakern.autodiff.rule import Rule


@functools.cache
def every() -> dict[Any, Rule]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {rule.op: rule for module in modules for rule in module.RULES}


def find(op: Any) -> Rule:
    if not callable(op) or op not in every():
        names = ", ".join(sorted(rule.op.__name__ for rule in every().values()))
        raise ValueError(f"op is {getattr(op, '__name__', op)!r}, which has no gradient; expected one of {names}")
    return every()[op]

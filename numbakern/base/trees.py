"""Arguments and results that are nested in tuples, named tuples, lists and dictionaries."""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[str, Any], Any], tree: Any, name: str = "args") -> Any:
    """A tree of the same form, with `function(path, leaf)` for each leaf."""
    if isinstance(tree, dict):
        return {key: mapped(function, value, f"{name}[{key!r}]") for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [mapped(function, value, f"{name}[{index}]") for index, value in enumerate(tree)]
        return tree._make(branches) if hasattr(tree, "_make") else type(tree)(branches)
    return function(name, tree)


def leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf, with its path."""
    found: list[tuple[str, Any]] = []
    mapped(lambda name, leaf: found.append((name, leaf)), tree)
    return found


def present(tree: Any) -> list[Any]:
    """The arrays of an op's results or gradients, which nest only in tuples: in order, without those that are None."""
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in present(branch)]
    return [] if tree is None else [tree]

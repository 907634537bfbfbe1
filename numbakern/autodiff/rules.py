"""Finding an op's `Rule` in the `grad.py` of its folder, and running the rule's two passes."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from numbakern.autodiff.shaping import shaped_like
from numbakern.base import options
from numbakern.call.declaration import DECLARED, Arguments, invoke
from numbakern.call.gradient import Backward, Rule


@functools.cache
def every() -> dict[Callable[..., Any], Rule]:
    """The rules by their ops. They are imported at the first call, so `import numbakern` loads no backward pass."""
    names = sorted({f"{op.__globals__['__package__']}.grad" for op in DECLARED})
    modules = [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]
    return {rule.op: rule for module in modules for rule in module.RULES}


def find(op: Any) -> Rule:
    if not callable(op) or op not in every():
        names = ", ".join(sorted(rule.op.__name__ for rule in every().values()))
        raise ValueError(f"op is {getattr(op, '__name__', op)!r}, which has no gradient; expected one of {names}")
    return every()[op]


def _refusal(rule: Rule, arguments: Arguments) -> str | None:
    """Why these arguments have no gradient, if so."""
    if arguments.get("state") is not None and DECLARED[rule.op].state:
        return "state is given, which is updated in place; expected initial_state and return_state"
    return rule.refuses(arguments)


def run_forward(rule: Rule, arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """The result, and the arrays that the rule saves."""
    if reason := _refusal(rule, arguments):
        raise ValueError(f"this call of {rule.op.__name__} has no gradient: {reason}")
    return rule.forward(arguments) if rule.forward else (invoke(rule.op, arguments), ())


def run_backward(rule: Rule, backward: Backward) -> dict[str, Any]:
    """The wanted gradients, each with the shape and dtype of its argument."""
    found = rule.backward(backward)
    wanted, chosen = (name for name in rule.parameters if name in backward.wanted), options.current.get()
    forced = (
        chosen.kernel is not None or chosen.config is not None
    )  # that kernel is the op's own, and none of the sums'
    with options.override(kernel=None, config=None) if forced else contextlib.nullcontext():
        return {name: shaped_like(found[name], backward.arguments[name]) for name in wanted}

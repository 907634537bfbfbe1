"""From a problem and a card to one kernel and its config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numbakern.base.hardware import Hardware
from numbakern.base.options import Options
from numbakern.dispatch.kernel import Kernel


@dataclass(frozen=True)
class Choice:
    kernel: Kernel[Any, Any]
    config: Any
    declined: dict[str, str]
    """Why each kernel that was passed over was."""
    problem: Any
    kernels: Sequence[Kernel[Any, Any]]
    """All that there were to choose from."""


def select(kernels: Sequence[Kernel[Any, Any]], problem: Any, hardware: Hardware, options: Options) -> Choice:
    """The kernel that `options` forces, if it is one of these, or else the first that takes the problem."""
    for kernel in kernels:
        if kernel.name == options.kernel:
            if reason := kernel.declines(problem, hardware):
                raise ValueError(f"kernel is {kernel.name!r}, which cannot run this call: {reason}")
            return Choice(kernel, options.config or kernel.choose(problem, hardware), {}, problem, kernels)
    declined: dict[str, str] = {}
    for kernel in kernels:
        reason = kernel.declines(problem, hardware) or kernel.defers(problem, hardware)
        if reason is None:
            return Choice(kernel, kernel.choose(problem, hardware), declined, problem, kernels)
        declined[kernel.name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"no kernel takes this call on the {hardware.name} ({reasons})")

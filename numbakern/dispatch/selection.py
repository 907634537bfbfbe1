"""From a problem and a card to one kernel and its config."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numbakern.base.hardware import Hardware
from numbakern.base.options import Options
from numbakern.dispatch import tables
from numbakern.dispatch.kernel import Kernel


class Pin(NamedTuple):
    """A kernel and a config for one exact problem, while they are being timed."""

    problem: Any
    kernel: str
    config: Any

    def pick(self) -> tables.Pick:
        return tables.Pick.of(self.kernel, self.config)


@dataclass(frozen=True)
class Choice:
    kernel: Kernel[Any, Any]
    config: Any
    declined: dict[str, str]
    """Why each kernel that was passed over was."""
    problem: Any
    kernels: Sequence[Kernel[Any, Any]]
    """All that there were to choose from."""
    table: str | None = None
    """`"user"` or `"shipped"`, if a tuned table made the choice."""


def select(kernels: Sequence[Kernel[Any, Any]], problem: Any, hardware: Hardware, options: Options) -> Choice:
    """The kernel that `options` forces, if it is one of these; or a tuned table's; or the first that takes it."""
    for kernel in kernels:
        if kernel.name == options.kernel:
            if reason := kernel.declines(problem, hardware):
                raise ValueError(f"kernel is {kernel.name!r}, which cannot run this call: {reason}")
            return Choice(kernel, options.config or kernel.choose(problem, hardware), {}, problem, kernels)
    declined = {kernel.name: "memory is short" for kernel in kernels if options.frugal and kernel.scratch_hungry}
    kernels = [kernel for kernel in kernels if kernel.name not in declined] if declined else kernels
    for kernel in kernels:
        reason = kernel.declines(problem, hardware) or kernel.defers(problem, hardware)
        if reason is None:
            heuristic = Choice(kernel, kernel.choose(problem, hardware), declined, problem, kernels)
            return _tuned(heuristic, hardware) if options.pins is None else _pinned(heuristic, options.pins)
        declined[kernel.name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"no kernel takes this call on the {hardware.name} ({reasons})")


def _pinned(heuristic: Choice, pins: tuple[Pin, ...]) -> Choice:
    for pin in pins:
        for kernel in heuristic.kernels:
            if (pin.problem, pin.kernel) == (heuristic.problem, kernel.name):
                return replace(heuristic, kernel=kernel, config=pin.config)
    return heuristic


def _tuned(heuristic: Choice, hardware: Hardware) -> Choice:
    """The nearest entry of the first table that has one which is valid for the problem."""
    problem, described = heuristic.problem, tables.describe(heuristic.problem)
    for source, table in tables.in_force(hardware).items():
        entry = table.nearest(described, tables.Pick.of(heuristic.kernel.name, heuristic.config))
        kernel = next((each for each in heuristic.kernels if entry and each.name == entry.best.kernel), None)
        if entry is None or kernel is None or kernel.declines(problem, hardware):
            continue
        exact = described.distance(entry.problem) == 0
        for config in (kernel.valid if exact else kernel.candidates)(problem, hardware):
            if tables.Pick.of(kernel.name, config).matches(entry.best):
                declined = heuristic.declined | {heuristic.kernel.name: f"the {source} table prefers {kernel.name}"}
                declined.pop(kernel.name, None)
                return Choice(kernel, config, declined, problem, heuristic.kernels, source)
    return heuristic

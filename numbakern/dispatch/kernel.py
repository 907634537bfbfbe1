"""What a family tells dispatch about each of its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

from numbakern.base.hardware import Hardware

Problem = TypeVar("Problem")
Config = TypeVar("Config")


class Kernel(ABC, Generic[Problem, Config]):
    """One technique for one kind of problem. Problems and configs are frozen dataclasses, and every method is pure."""

    name: ClassVar[str]
    """What `nk.options(kernel=...)` and `nk.explain` call it."""
    scratch_hungry: ClassVar[bool] = False
    """Whether it buys its speed with scratch memory, so that a later kernel should run when memory is short."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        """Why it cannot run the problem on this card, if it cannot."""
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        """Why a later kernel suits the problem better, if one does. It still runs the problem when forced."""
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        """The config that is expected to be fastest. A kernel defines this, or `candidates` best first, or both."""
        return next(iter(self.candidates(problem, hardware)))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Config]:
        """The configs that are valid for the problem and worth timing, that of `choose` among them."""
        return [self.choose(problem, hardware)]

    def valid(self, problem: Problem, hardware: Hardware) -> Iterable[Config]:
        """The candidates, and any configs that only the cost model keeps from being candidates."""
        return self.candidates(problem, hardware)

    @abstractmethod
    def launch(self, program: Any, problem: Problem, config: Config, operands: Any) -> None:
        """Add the launches that solve the problem to a `Program`. `operands` is the family's own record of views."""

"""The errors of an emulated kernel."""

from numbakern.base.errors import DeviceError


class KernelFault(DeviceError):
    """A kernel broke a rule of the machine. The message names the kernel, block, thread and instruction."""


class Violation(Exception):
    """What went wrong inside one instruction. Whoever runs or decodes it adds where, and raises `KernelFault`."""

    def __init__(self, problem: str, lane: int | None = None) -> None:
        super().__init__(problem)
        self.lane = lane
        """The lane that is at fault. `None` stands for the first active one."""

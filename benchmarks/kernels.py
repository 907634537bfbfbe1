"""Compile time, registers and spills of each kernel, as the first case that uses it builds it. No GPU is needed.

Each series is named by its kernel's stable id.
"""

import contextlib
import time

from numbakern.base import options
from numbakern.base.hardware import A100, H100
from numbakern.bench import catalogue
from numbakern.bench.dry_run import dry_run, requests_of
from numbakern.bench.state import Skipped
from numbakern.compiler import cache


def _kernels() -> dict[str, cache.Request]:
    """Planned for an H100, and then for an A100, which brings in the kernels that Hopper has no use for."""
    found: dict[str, cache.Request] = {}
    for hardware in (H100, A100):
        for case in catalogue.select(catalogue.built_in()):
            with contextlib.suppress(Skipped), options.override(pins=()):
                for request in requests_of(dry_run(case, hardware).timed):
                    found.setdefault(request.builder.id, request)
    return dict(sorted(found.items()))


_KERNELS = _kernels()


class Kernels:
    params = (list(_KERNELS),)
    param_names = ("kernel",)

    def track_registers(self, kernel: str) -> int:
        return cache.load(_KERNELS[kernel]).resources.registers

    def track_spills(self, kernel: str) -> int:
        return cache.load(_KERNELS[kernel]).resources.spilled_bytes

    def track_compile_time(self, kernel: str) -> float:
        """With the import of Numba, as a user's first call has."""
        began = time.perf_counter()
        cache.compile_afresh(_KERNELS[kernel])
        return time.perf_counter() - began

    track_registers.unit = "registers"
    track_spills.unit = "bytes"
    track_compile_time.unit = "seconds"

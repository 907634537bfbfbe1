"""PTX to cubin, through ptxas."""

import functools
import re
import tempfile
import warnings
from pathlib import Path

from numbakern.base.errors import DeviceError
from numbakern.base.launch import Binary, Resources
from numbakern.compiler import toolchain


def assemble(ptx: str, name: str, architecture: str, parameters: tuple[str, ...]) -> Binary:
    """Assemble the entry `name` of `ptx`. The driver gets cubins, since it may not read PTX newer than itself."""
    _warn_once_if_old()
    with tempfile.TemporaryDirectory(prefix="numbakern-") as folder:
        source, target = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        done = toolchain.run_ptxas("--verbose", f"-arch={architecture}", str(source), "-o", str(target))
        report = done.stdout + done.stderr
        if done.returncode:
            mismatch = "Unsupported .version" in report or "gpu-name" in report
            advice = f"\nptxas must be at least as new as NVVM and the card. {toolchain.REMEDY}" if mismatch else ""
            raise DeviceError(f"ptxas refused the kernel {name} for {architecture}:\n{report[:2000].strip()}{advice}")
        return Binary(name, architecture, parameters, ptx, target.read_bytes(), _resources(report))


@functools.cache
def _warn_once_if_old() -> None:
    if advice := toolchain.ptxas_advice():
        warnings.warn(advice, RuntimeWarning, stacklevel=1)


def _resources(report: str) -> Resources:
    def figure(pattern: str) -> int:
        return max(map(int, re.findall(pattern, report)), default=0)

    return Resources(
        registers=figure(r"Used (\d+) registers"),
        spilled_bytes=figure(r"(\d+) bytes spill stores"),
        stack_bytes=figure(r"(\d+) bytes stack frame"),
        static_shared_bytes=figure(r"(\d+) bytes smem"),
        warnings=tuple(line for line in report.splitlines() if "warning" in line or "Performance Loss" in line),
    )

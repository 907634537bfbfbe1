"""Timing any GPU callable, with NVBench's method. docs/benchmarking.md is the manual."""

from numbakern.bench.definition import Benchmark, Target, benchmark, powers_of_two
from numbakern.bench.measurement import Measurement
from numbakern.bench.sampling import DeadlockError, Launch, Timer
from numbakern.bench.state import State
from numbakern.bench.timing import measure, measure_in_turn

__all__ = [
    "Benchmark",
    "DeadlockError",
    "Launch",
    "Measurement",
    "State",
    "Target",
    "Timer",
    "benchmark",
    "measure",
    "measure_in_turn",
    "powers_of_two",
]

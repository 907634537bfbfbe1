"""Many mixed calls with changing shapes leave memory flat, and every cache has a bound."""

import ast
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.bench.dry_run import RecordingDevice
from numbakern.call.plan import plans
from numbakern.runtime import backends
from tests.support.processes import ROOT

F16, WIDTH = np.float16, 64
USUAL_ROWS, SHORTEST = 16, 256


class Mixture:
    """Eight kinds of call in turn. Most have one of a few shapes, and some have one that was never seen."""

    def __init__(self, most_rows, period):
        self.x, self.weight = nk.zeros((most_rows, WIDTH), F16), nk.zeros((WIDTH, WIDTH), F16)
        self.host, self.period = np.zeros((most_rows, WIDTH), F16), period
        self.calls = [
            lambda x: nk.linear(x, self.weight),
            nk.rms_norm,
            lambda x: x * (1 / len(x)),
            lambda x: nk.cumsum(x, axis=1),
            lambda x: nk.scaled_dot_product_attention(x[None, None, :4], x[None, None], x[None, None]),
            lambda x: nk.quantize(x, "int8"),
            lambda x: nk.sum(x, axis=1),
            nk.silu,
        ]

    def run(self, novel_rows):
        """`period` calls for each of these lengths, and a round trip through the host."""
        usual = [self.x[: SHORTEST + rows] for rows in range(USUAL_ROWS)]
        for turn, rows in enumerate(novel_rows):
            self.calls[turn % 8](self.x[:rows])
            for index in range(turn, turn + self.period - 1):
                self.calls[index % 8](usual[index // 8 % USUAL_ROWS])
            if turn % 8 == 0:
                nk.asnumpy(nk.asarray(self.host[:rows]))


def python_objects():
    gc.collect()
    return sys.getallocatedblocks()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


class Planner(RecordingDevice):
    """It plans every call for an H100, and runs nothing."""

    def launches_for(self, program):
        return [lambda addresses, stream: program and None]


def test_host_memory_stays_flat(monkeypatch):
    monkeypatch.setattr(plans, "capacity", 200)
    planner = Planner(H100)
    planner.backend = "planner"
    backends.install(planner)
    with options.override(backend=planner.backend):
        mixture = Mixture(most_rows=20_000, period=3)
        mixture.run(range(300, 10_000, 9))
        for rows in range(1, 1100):  # fills the cache of the quantizer's schemes
            nk.quantize(mixture.x[:rows], "int8")
        mixture.run(range(301, 10_000, 30))
        before = python_objects()
        mixture.run(range(10_000, 11_600))
        assert python_objects() - before < 800  # of 1600 new shapes, each of which makes dozens of objects
    assert len(plans) == 200


@pytest.mark.gpu
def test_100000_mixed_calls_leave_all_memory_flat():
    from numbakern.runtime.cuda import pinned

    def usage():
        nk.synchronize()
        objects, device = python_objects(), backends.device()
        with device.context.current():
            device.pool.drop_spares()
            nk.synchronize()
            on_device = device.pool.in_use()
        locked = sum(each.memory.size for each in gc.get_objects() if type(each) is pinned.Block)
        return np.array([on_device, locked, objects, resident_bytes()])

    nk.release_memory()
    mixture = Mixture(most_rows=12_000, period=2)
    mixture.run(range(300, 12_000, 4))  # more plans than the cache holds, and every kernel
    before, mixture.period = usage(), 50
    mixture.run(range(2001, 10_001, 4))
    growth = usage() - before
    print("Growth of device bytes, pinned bytes, Python's objects and resident bytes:", growth)
    # Pooled pinned blocks and new entries of the quantizer's bounded cache are allowed for. One object a call is not.
    assert (growth <= [0, 16 << 20, 20_000, 32 << 20]).all()


FINITE = {
    "arrays.lending._in_cupy": "one for each of NumPy's and SciPy's functions",
    "arrays.operators.masked_op_of": "one for each ufunc, dtype and casting",
    "arrays.operators.op_of": "one for each ufunc, dtype and casting",
    "arrays.protocols._parameters": "one for each of our functions",
    "arrays.protocols._required": "one for each of NumPy's functions",
    "arrays.reductions.monoids._monoid": "one for each reduction and dtype",
    "arrays.scatter.params.scatter_params": "one for each number of axes",
    "bench.cuda_timer.blocking_kernel": "one for each kind of card",
    "bench.inputs._draws": "two",
    "bench.dry_run.dry_run_device": "one for each kind of card",
    "call.copies.copy_params": "one for each number of axes",
    "call.declaration.variadic": "one for each op",
    "call.host_sums._adding": "one for each of our terms",
    "compiler.host._own_loop": "one for each of our loops",
    "compiler.instruction.instruction": "one for each variant of a PTX instruction",
    "compiler.sources._closure": "one for each of our modules",
    "compiler.sources._locate": "one for each of our modules",
    "compiler.sources._read": "one for each of our modules",
    "dispatch.tables.in_force": "one for each kind of card",
    "emulator.launch_limits._introduced": "one for each variant of a PTX instruction",
    "emulator.opcodes.look_up": "one for each variant of a PTX instruction",
    "gemm.dense.thin_tiles._strided_copy": "two for each size of a `cp.async`",
    "ptx.mma.mma_sync": "one for each dtype",
    "ptx.mma.mma_sync_f64": "three",
    "quantization.encoder._packer": "one for each 8-bit float",
    "quantization.repacking._deinterleaver": "one for each width and order of codes",
    "scans.prefix.plans.scan_tensor_type": "one for each number of axes",
    "scans.prefix.reference._loop_of": "one for each of our steps",
    "tiles.thread_groups.exclusive_sum_of": "one for each dtype",
    "torch.replays._tracer_for": "one for each GPU",
}


def test_a_cache_with_no_limit_has_finitely_many_keys():
    """One whose keys hold a shape, a number or a user's function must be an `lru_cache` or a `FifoCache`."""
    unlimited = set()
    for path in ROOT.glob("numbakern/**/*.py"):
        if "cache" in (text := path.read_text()):
            module = ".".join(path.relative_to(ROOT / "numbakern").with_suffix("").parts)
            for node in ast.walk(ast.parse(text)):
                decorators = [
                    ast.unparse(each).removeprefix("functools.") for each in getattr(node, "decorator_list", ())
                ]
                if {"cache", "lru_cache(None)", "lru_cache(maxsize=None)"} & set(decorators) and ast.unparse(node.args):
                    unlimited.add(f"{module}.{node.name}")
    assert unlimited <= FINITE.keys()

"""Planted mistakes that the emulator must catch. These would hang or corrupt a GPU, so they never run on one."""

import struct

import numpy as np
import pytest

from numbakern.base.errors import DeviceError
from numbakern.base.hardware import EMULATED
from numbakern.base.launch import Binary, Geometry, Resources, TensorLayout
from numbakern.emulator.faults import KernelFault
from numbakern.emulator.machine import Machine
from tests.emulator.harness import registers, source, wait_for

POISON = 0xFFFFFFFF
WORDS = 256
ONE_THREAD = "setp.eq.u32 %p0, %thread, 0;"
BARRIER = f"{ONE_THREAD} @%p0 mbarrier.init.shared.b64 [%shared+4096], 1; bar.sync 0;"
BULK_LOAD = """@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%shared+4096], {};
    @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%shared], [%x], 64, [%shared+4096];"""
BULK_STORE = """@%p0 cp.async.bulk.global.shared::cta.bulk_group [%x], [%shared], 512; cp.async.bulk.commit_group;"""
OWN_WORD = "mad.lo.u32 %r9, %thread, 4, %shared;"
REPORT = "st.global.u32 [%my_x], %r0;"
# Every row of both factors is the same 128 bytes of ones.
ONES = f"{OWN_WORD} st.shared.u32 [%r9], 0x3C003C00;"
PRODUCT = f"""shr.u32 %r8, %shared, 4; cvt.u64.u32 %d0, %r8; setp.ne.u32 %p1, 0, 0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers(4)}, %d0, %d0, %p1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
PUBLISH, FENCE, WAIT = "fence.proxy.async; bar.sync 0;", "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"


def binary(body, directives="", registers_each=32):
    ptx = source(body, "sm_90a", {"x": np.zeros(WORDS, np.uint32)}, directives=directives)
    return Binary("probe", "sm_90a", ("Q",), ptx, b"", Resources(registers_each, 0, 0, 0, ()))


def launch(body, threads=32, blocks=1, shared=8192, cluster=1, target="sm_90", seed=0, **options):
    """Run `body` on a buffer that holds 0, 1, 2 and so on, and return the buffer."""
    machine = Machine(EMULATED[target], seed)
    address = machine.allocate(4 * WORDS)
    words = machine.memory(address, 4 * WORDS).view(np.uint32)
    words[:] = np.arange(WORDS)
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), shared, cluster)
    machine.launch(binary(body, **options), geometry, [struct.pack("Q", address)])
    return words


def test_a_wrong_index_names_the_kernel_block_thread_and_instruction():
    with pytest.raises(KernelFault) as caught:
        launch("ld.global.u32 %r0, [%my_x+4];", threads=64, blocks=4)
    for part in ("offset 1024 of an allocation of 1024", "probe", "block (3, 0, 0)", "thread (63, 0, 0)", "[%my_x+4]"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.u8 [%my_x+-1], 0;", "offset -1 of an allocation"),
        ("mov.u64 %d0, 0; st.u32 [%d0], 0;", "never allocated"),
        ("ld.global.v2.u32 {%r0, %r1}, [%my_x];", "misaligned access to 8 bytes of global"),
        ("st.shared.u32 [%shared+8192], 0;", "out-of-bounds access to 4 bytes of shared"),
        ("ld.shared.u32 %r0, [%shared+-4];", "offset -4 of 8192"),
        ("ld.shared.u32 %r0, [%shared+2];", "misaligned access to 4 bytes of shared"),
        (".local .align 4 .b8 frame[8]; st.local.u32 [frame+8], 0;", "out-of-bounds access to 4 bytes of local"),
        ("cp.async.cg.shared.global [%shared], [%x+1024], 16, 1;", "out-of-bounds"),
        ("trap;", "trapped"),
        ("frobnicate.b32 %r0, %r1;", "does not know this instruction, at `frobnicate.b32"),
        ("add.wobbly.s32 %r0, %r1, %r2;", "qualifier .wobbly"),
        ("shfl.sync.idx.b32 %r0, %r1, 0, 31, 1;", "not in its own member mask"),
        (f"{ONE_THREAD} @%p0 ret; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;", "all 32 lanes"),
        ("bar.sync 16;", "barriers 0 to 15"),
        ("bar.sync 1, 64;", "deadlock"),
        ("mbarrier.arrive.shared.b64 _, [%shared];", "no mbarrier has been initialised"),
        (BARRIER + wait_for("%shared+4096"), "(?s)deadlock.*try_wait"),
        (BARRIER + BULK_LOAD.format(128) + wait_for("%shared+4096"), "deadlock"),
        (BARRIER + BULK_LOAD.format(64), "exits without waiting"),
        ("SPIN: ld.volatile.global.u32 %r0, [%x]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;", "deadlock"),
        ("SPIN: atom.global.or.b32 %r0, [%x], 0; bar.sync 0; bra SPIN;", "deadlock"),
    ],
)
def test_faults(body, message):
    with pytest.raises(KernelFault, match=message):
        launch(body, threads=1 if "atom" in body else 32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ONES + "bar.sync 0;" + FENCE + PRODUCT + WAIT, "no fence.proxy.async"),
        (ONES + "fence.proxy.async;" + FENCE + PRODUCT + WAIT, "no barrier"),
        (ONES + PUBLISH + PRODUCT + WAIT, "no wgmma.fence"),
        (ONES + PUBLISH + FENCE + PRODUCT + "st.shared.u32 [%r9], 0;" + WAIT, "changed while `wgmma"),
        (ONE_THREAD + ONES + "bar.sync 0;" + BULK_STORE, "no fence.proxy.async"),
        (ONE_THREAD + ONES + PUBLISH + BULK_STORE, "exits without waiting"),
        (
            ONE_THREAD + ONES + PUBLISH + BULK_STORE + "@%p0 st.shared.u32 [%r9], 0; cp.async.bulk.wait_group 0;",
            "overwritten",
        ),
        ("setmaxnreg.inc.sync.aligned.u32 232;", "(?s)deadlock.*setmaxnreg"),
    ],
)
def test_faults_of_the_asynchronous_proxy(body, message):
    with pytest.raises(KernelFault, match=message):
        launch(body, threads=128)


@pytest.mark.parametrize(
    ("before", "wait", "after", "value"),
    [
        (
            "cp.async.ca.shared.global [%shared], [%x+28], 4; cp.async.commit_group;",
            "cp.async.wait_group 0;",
            "ld.shared.u32 %r0, [%shared];",
            7,
        ),
        (
            BARRIER + BULK_LOAD.format(64),
            wait_for("%shared+4096"),
            "ld.shared.u32 %r0, [%shared+28];" + wait_for("%shared+4096"),
            7,
        ),
        (ONES + PUBLISH + FENCE + PRODUCT, WAIT, "", np.float32(16).view(np.uint32)),
    ],
    ids=["cp.async", "bulk", "wgmma"],
)
def test_a_dropped_wait_reads_poison(before, wait, after, value):
    assert launch(before + wait + after + REPORT, threads=128)[0] == value
    assert POISON in launch(before + after + REPORT, threads=128)[:128]


@pytest.mark.parametrize("copy", ["mov.b32 %r7, %r0;", ONE_THREAD + "@%p0 mov.b32 %r7, %r0; @!%p0 mov.b32 %r7, %r1;"])
def test_a_copy_of_an_accumulator_in_flight_gets_the_result(copy):
    body = ONES + PUBLISH + FENCE + PRODUCT + copy + WAIT + "st.global.u32 [%my_x], %r7;"
    assert (launch(body, threads=128)[:128].view(np.float32) == 16).all()


@pytest.mark.parametrize(
    "read", ["", "ld.shared.u32 %r0, [%shared];", ".local .align 4 .b8 frame[4]; ld.local.u32 %r0, [frame];"]
)
def test_fresh_registers_and_memory_hold_poison(read):
    assert (launch(read + REPORT)[:32] == POISON).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_missing_barrier_shows(seed):
    write, read = OWN_WORD + "st.shared.u32 [%r9], %id;", "xor.b32 %r9, %r9, 128; ld.shared.u32 %r0, [%r9];" + REPORT
    assert (launch(write + "bar.sync 0;" + read, 64, 4, seed=seed) == np.arange(WORDS) ^ 32).all()
    assert POISON in launch(write + read, 64, 4, seed=seed)


def test_the_seed_decides_the_order_of_warps():
    body = "bar.sync 0; atom.global.add.u32 %r0, [%x+1020], 1;" + REPORT
    orders = [launch(body, threads=192, seed=seed).tobytes() for seed in (0, 0, 1, 2, 3)]
    assert orders[0] == orders[1]
    assert len(set(orders)) > 2


def test_the_shared_memory_of_a_block_that_has_exited():
    body = """setp.eq.u32 %p0, %block, 1; @%p0 ret; barrier.cluster.arrive; barrier.cluster.wait;
        mapa.shared::cluster.u32 %r1, %shared, 1; ld.shared::cluster.u32 %r0, [%r1];"""
    with pytest.raises(KernelFault, match="has exited"):
        launch(body, blocks=2, cluster=2)


def test_blocks_that_wait_for_more_than_fit_on_the_card():
    body = """red.global.add.u32 [%x], 1;
        SPIN: ld.volatile.global.u32 %r0, [%x]; setp.lt.u32 %p0, %r0, 5; @%p0 bra SPIN;"""
    assert launch(body, threads=1, blocks=5)[0] == 5
    with pytest.raises(KernelFault, match="1 more blocks cannot start"):
        launch(body, threads=1, blocks=5, shared=200_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 1025}, "its block is"),
        ({"blocks": 0}, "its grid is"),
        ({"threads": 64, "directives": ".maxntid 32, 1, 1"}, "at most 32"),
        ({"threads": 32, "directives": ".reqntid 64"}, "reqntid"),
        ({"threads": 1024, "registers_each": 72}, "73728 registers"),
        ({"shared": 100 << 10, "target": "sm_89"}, "bytes of shared memory"),
        ({"blocks": 3, "cluster": 2}, "whole number of clusters"),
        ({"blocks": 2, "cluster": 2, "target": "sm_80"}, "its cluster has 2"),
        ({"body": "cp.async.commit_group;", "target": "sm_75"}, "sm_75 lacks the instruction `cp.async"),
        ({"body": FENCE, "target": "sm_89"}, "sm_89 lacks the instruction `wgmma"),
    ],
)
def test_launch_limits(options, message):
    with pytest.raises(KernelFault, match=message):
        launch(**{"body": "", **options})


def test_parameters_must_fit_the_kernel():
    with pytest.raises(KernelFault, match=r"\[8\] bytes, but was given \[4\]"):
        Machine(EMULATED["sm_90"]).launch(binary(""), Geometry((1, 1, 1), (1, 1, 1)), [bytes(4)])


def test_allocations():
    machine = Machine(EMULATED["sm_80"])
    first, second = machine.allocate(5), machine.allocate(0)
    assert first % 256 == second % 256 == 0
    assert 1 << 32 < first < second
    assert machine.memory(first, 5).tolist() == [255] * 5
    with pytest.raises(DeviceError, match="out-of-bounds"):
        machine.memory(first, 6)
    machine.free(first)
    with pytest.raises(KernelFault, match="freed"):
        machine.launch(binary(REPORT), Geometry((1, 1, 1), (1, 1, 1)), [struct.pack("Q", first)])
    with pytest.raises(DeviceError, match="no live allocation"):
        machine.free(first)
    with pytest.raises(DeviceError, match="out of memory"):
        machine.allocate(1 << 50)


@pytest.mark.parametrize(
    ("offset", "changes", "message"),
    [
        (8, {}, "address must be a multiple of 16"),
        (0, {"strides": (136,)}, "each stride"),
        (0, {"shape": (0, 8)}, "each length must"),
        (0, {"box": (64, 257)}, "1 to 256"),
        (0, {"box": (4, 8)}, "multiple of 16 bytes"),
        (0, {"swizzle": 64}, "longer than the swizzle"),
        (0, {"shape": (8,) * 6}, "rank"),
    ],
)
def test_tensor_map_rules(offset, changes, message):
    machine, layout = Machine(EMULATED["sm_90"]), TensorLayout(2, (64, 8), (128,), (64, 8), 128)
    address = machine.allocate(1024)
    assert len(machine.encode_tensor_map(address, layout)) == 128
    with pytest.raises(DeviceError, match=message):
        machine.encode_tensor_map(address + offset, layout._replace(**changes))

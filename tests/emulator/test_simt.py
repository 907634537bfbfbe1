"""Divergence, calls, state spaces, warp instructions, barriers and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.harness import load_row, needs, run, store_row

pytestmark = pytest.mark.usefixtures("backend")

LANE = np.arange(32)


def words(*shape):
    return np.zeros(shape, np.uint32)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 1 << 32, shape, np.uint32)


def mask_of(flags):
    return sum(1 << lane for lane in range(32) if flags[lane])


def test_divergent_loops_and_a_ragged_block():
    body = """
        add.u32 %r0, %id, 1; mov.u32 %r1, 0; bra TEST;
        ODD: mad.lo.u32 %r0, %r0, 3, 1; bra COUNT;
        TEST: setp.eq.u32 %p0, %r0, 1; @%p0 bra DONE;
        and.b32 %r2, %r0, 1; setp.ne.u32 %p1, %r2, 0; @%p1 bra ODD;
        shr.u32 %r0, %r0, 1;
        COUNT: add.u32 %r1, %r1, 1; bra TEST;
        DONE: st.global.u32 [%my_out], %r1;
    """

    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

    assert run(body, threads=45, blocks=3, out=words(135)).out.tolist() == [collatz_steps(n) for n in range(1, 136)]


def test_calls_and_module_variables():
    module = """
        .const .align 4 .u32 table[4] = {5, 7, 11, 13};
        .global .align 4 .b8 bytes[8] = {1, 0, 0, 0, 2};
        .func (.param .b32 result) look_up(.param .b32 index) {
            .reg .b32 i; .reg .b64 a; .reg .pred p;
            ld.param.u32 i, [index]; st.param.b32 [result], 0;
            setp.gt.u32 p, i, 3; @p ret;
            mov.u64 a, table; mad.wide.u32 a, i, 4, a; ld.const.u32 i, [a]; st.param.b32 [result+0], i; ret;
        }
    """
    body = """
        { .param .b32 given; .param .b32 taken;
          st.param.b32 [given], %lane; call.uni (taken), look_up, (given); ld.param.b32 %r0, [taken]; }
        ld.global.u32 %r1, [bytes+4]; mul.lo.u32 %r0, %r0, %r1; st.global.u32 [%my_out], %r0;
    """
    assert run(body, module=module, out=words(32)).out.tolist() == [10, 14, 22, 26] + [0] * 28


def test_one_generic_access_reaches_three_spaces():
    body = """
        .local .align 16 .b8 frame[16];
        mov.u64 %d0, frame; cvta.local.u64 %d0, %d0;
        mad.lo.u32 %r4, %lane, 16, %shared; cvt.u64.u32 %d1, %r4; cvta.shared.u64 %d1, %d1;
        rem.u32 %r5, %lane, 3; setp.eq.u32 %p0, %r5, 0; setp.eq.u32 %p1, %r5, 1;
        selp.b64 %d2, %d1, %my_spare, %p1; selp.b64 %d2, %d0, %d2, %p0;
        ld.global.nc.L1::no_allocate.v4.u32 {%r0, %r1, %r2, %r3}, [%my_x];
        st.v4.u32 [%d2], {%r3, %r2, %r1, %r0};
        @%p0 ld.local.v2.u32 {%r6, %r7}, [frame+8];
        @%p1 ld.shared.v2.u32 {%r6, %r7}, [%r4+8];
        @!%p0 bra GLOBAL; bra STORE;
        GLOBAL: @!%p1 ld.global.v2.u32 {%r6, %r7}, [%my_spare+8];
        STORE: ld.s8 %r8, [%d2+12];
    """
    x = noise(32, 4)
    out = run(body + store_row("out", 3, 6), shared=512, x=x, spare=words(32, 4), out=words(32, 3)).out
    assert_array_equal(out, np.stack([x[:, 1], x[:, 0], x[:, 0].astype(np.int8).astype(np.uint32)], axis=1))


@pytest.mark.parametrize(
    ("operation", "source", "valid"),
    [
        ("idx.b32 %r1|%p0, %r0, 5, 31", np.full(32, 5), LANE >= 0),
        ("idx.b32 %r1|%p0, %r0, 11, 0x181F", LANE // 8 * 8 + 3, LANE >= 0),
        ("bfly.b32 %r1|%p0, %r0, 9, 31", LANE ^ 9, LANE >= 0),
        ("up.b32 %r1|%p0, %r0, 3, 0", LANE - 3, LANE >= 3),
        ("up.b32 %r1|%p0, %r0, 3, 0x1000", LANE - 3, LANE % 16 >= 3),
        ("down.b32 %r1|%p0, %r0, 2, 0x181F", LANE + 2, LANE % 8 < 6),
    ],
)
def test_shuffles(operation, source, valid):
    x = noise(64)
    body = f"{load_row('x', 1)} shfl.sync.{operation}, -1; selp.u32 %r2, 1, 0, %p0; {store_row('out', 2, 1)}"
    out = run(body, threads=64, x=x, out=words(64, 2)).out.reshape(2, 32, 2)
    assert_array_equal(out[..., 0], x.reshape(2, 32)[:, np.where(valid, source, LANE)])
    assert_array_equal(out[..., 1], [valid, valid])


def test_votes_and_matches_within_half_warps():
    body = """
        setp.lt.u32 %p1, %lane, 16; selp.b32 %r9, 0xFFFF, 0xFFFF0000, %p1;
        ld.global.u32 %r8, [%my_x]; setp.eq.u32 %p0, %r8, 1;
        @%p1 bra LOW; vote.sync.ballot.b32 %r0, %p0, 0xFFFF0000; bra BOTH;
        LOW: vote.sync.ballot.b32 %r0, %p0, 0xFFFF;
        BOTH: vote.sync.all.pred %p2, %p0, %r9; selp.u32 %r1, 1, 0, %p2;
        vote.sync.any.pred %p2, !%p0, %r9; selp.u32 %r2, 1, 0, %p2;
        match.any.sync.b32 %r3, %r8, -1;
    """
    x = np.where(LANE < 16, 1, LANE % 3).astype(np.uint32)
    out = run(body + store_row("out", 4), x=x, out=words(32, 4)).out
    for lane in range(32):
        half = LANE // 16 == lane // 16
        assert out[lane].tolist() == [mask_of(half & (x == 1)), lane < 16, lane >= 16, mask_of(x == x[lane])]


def test_warp_reductions():
    needs(8)
    x = noise(32)
    body = "redux.sync.add.u32 %r1, %r0, -1; redux.sync.min.s32 %r2, %r0, -1; redux.sync.xor.b32 %r3, %r0, -1;"
    out = run(load_row("x", 1) + body + store_row("out", 3, 1), x=x, out=words(32, 3)).out
    expected = [x.sum(dtype=np.uint32), x[x.view(np.int32).argmin()], np.bitwise_xor.reduce(x)]
    assert_array_equal(out, np.tile(expected, (32, 1)))


def test_one_lane_of_each_warp_is_elected():
    needs(9)
    body = "elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;" + store_row("out", 1)
    assert run(body, threads=96, out=words(96)).out.reshape(3, 32).sum(axis=1).tolist() == [1, 1, 1]


def test_lanes_meet_at_different_warp_barriers():
    body = """
        mad.lo.u32 %r1, %lane, 4, %shared; xor.b32 %r2, %r1, 4; and.b32 %r3, %lane, 1; setp.eq.u32 %p0, %r3, 0;
        @%p0 bra EVEN;
        st.shared.u32 [%r1], %lane; bar.warp.sync -1; ld.shared.u32 %r0, [%r2]; bra DONE;
        EVEN: add.u32 %r4, %lane, 100; st.shared.u32 [%r1], %r4; bar.warp.sync -1; ld.shared.u32 %r0, [%r2];
        DONE: st.global.u32 [%my_out], %r0;
    """
    assert_array_equal(run(body, shared=128, out=words(32)).out, (LANE ^ 1) + 100 * (LANE % 2))


def test_a_barrier_excuses_warps_that_have_exited():
    body = """
        setp.ge.u32 %p0, %thread, 96; @%p0 ret;
        mad.lo.u32 %r1, %thread, 4, %shared; st.shared.u32 [%r1], %id; bar.sync 0;
        mad.lo.s32 %r1, %thread, -4, %shared; ld.shared.u32 %r0, [%r1+380]; st.global.u32 [%my_out], %r0;
    """
    out = run(body, threads=160, blocks=5, shared=384, out=words(800)).out.reshape(5, 160)
    assert_array_equal(out[:, :96], np.arange(800).reshape(5, 160)[:, 95::-1])


def test_a_named_barrier_hands_data_from_one_warp_to_another():
    body = """
        mad.lo.u32 %r1, %lane, 4, %shared; shr.u32 %r2, %thread, 5;
        setp.eq.u32 %p0, %r2, 1; @%p0 ret; setp.eq.u32 %p0, %r2, 0; @%p0 bra TAKE;
        st.shared.u32 [%r1], %thread; bar.arrive 3, 64; ret;
        TAKE: bar.sync 3, 64; ld.shared.u32 %r0, [%r1]; st.global.u32 [%my_out], %r0;
    """
    assert_array_equal(run(body, threads=96, shared=128, out=words(32)).out, LANE + 64)


def test_barrier_reductions():
    body = """
        setp.lt.u32 %p0, %id, 150; bar.red.popc.u32 %r0, 0, %p0;
        bar.red.and.pred %p1, 0, %p0; selp.u32 %r1, 1, 0, %p1; bar.red.or.pred %p1, 0, %p0; selp.u32 %r2, 1, 0, %p1;
    """
    out = run(body + store_row("out", 3), threads=96, blocks=3, out=words(288, 3)).out
    assert_array_equal(out, np.repeat([[96, 1, 1], [54, 0, 1], [0, 0, 0]], 96, axis=0))


def test_atomics():
    body = """
        ld.global.u32 %r1, [%my_x]; atom.global.add.u32 %r0, [%cells], 1; st.global.u32 [%my_tickets], %r0;
        red.global.max.u32 [%cells+4], %r1; red.global.xor.b32 [%cells+8], %r1;
        atom.global.inc.u32 %r0, [%cells+12], 6; atom.global.cas.b32 %r0, [%cells+16], 0, %r1;
        red.global.add.f32 [%cells+20], 0f3F000000;
    """
    x = noise(192)
    got = run(body, threads=64, blocks=3, x=x, cells=words(6), tickets=words(192))
    assert sorted(got.tickets) == list(range(192))
    assert got.cells[:4].tolist() == [192, x.max(), np.bitwise_xor.reduce(x), 192 % 7]
    assert got.cells[4] in x
    assert got.cells[5:].view(np.float32) == 96


def test_vector_and_half_atomics():
    needs(9)
    body = """
        mov.b32 %r0, 0f3F800000; mov.b32 %r1, 0f40000000; red.global.add.v2.f32 [%singles], {%r0, %r1};
        mov.b32 %r2, 0x40003C00; red.global.add.noftz.f16x2 [%halves], %r2;
    """
    got = run(body, threads=64, singles=np.zeros(2, np.float32), halves=np.zeros(2, np.float16))
    assert got.singles.tolist() == got.halves.tolist() == [64, 128]


def test_a_lock_among_the_lanes_of_a_warp():
    body = """
        TRY: atom.acquire.gpu.global.cas.b32 %r0, [%cells], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra TRY;
        ld.volatile.global.u32 %r1, [%cells+4]; add.u32 %r1, %r1, 1; st.volatile.global.u32 [%cells+4], %r1;
        atom.release.gpu.global.exch.b32 %r0, [%cells], 0;
    """
    assert run(body, threads=40, blocks=2, cells=words(2)).cells.tolist() == [0, 80]


def test_blocks_wait_for_their_predecessors():
    """There are more blocks than the emulated card holds at once. Tickets give the order, as any card allows."""
    body = """
        setp.ne.u32 %p0, %thread, 0; @%p0 bra JOIN;
        atom.global.add.u32 %r1, [%ticket], 1; mad.wide.u32 %d0, %r1, 4, %chain;
        SPIN: ld.acquire.gpu.global.u32 %r0, [%d0]; setp.eq.u32 %p1, %r0, 0; @%p1 bra SPIN;
        add.u32 %r0, %r0, 1; st.release.gpu.global.u32 [%d0+4], %r0;
        JOIN: bar.sync 0;
    """
    chain = words(81)
    chain[0] = 1
    assert_array_equal(run(body, threads=64, blocks=80, ticket=words(1), chain=chain).chain, np.arange(1, 82))


def test_resident_blocks_wait_for_each_other():
    body = """
        red.release.gpu.global.add.u32 [%count], 1;
        SPIN: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r0, [%count]; setp.lt.u32 %p0, %r0, 256; @%p0 bra SPIN;
        st.global.u32 [%my_out], %r0;
    """
    assert (run(body, threads=64, blocks=4, count=words(1), out=words(256)).out == 256).all()


def test_the_clock_advances():
    body = """
        mov.u64 %d0, %globaltimer;
        SPIN: mov.u64 %d1, %globaltimer; sub.u64 %d1, %d1, %d0; setp.lt.u64 %p0, %d1, 50000; @%p0 bra SPIN;
        st.global.u64 [%my_out], %d1;
    """
    assert (run(body, out=np.zeros(32, np.uint64)).out >= 50000).all()

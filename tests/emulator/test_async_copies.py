"""Asynchronous copies, mbarriers and clusters."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.harness import Mapped, copy_words, needs, run, swizzle_rows, wait_for

pytestmark = pytest.mark.usefixtures("backend")

BARRIER = "%shared+8192"
SHARED = 8200
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes"
SIGNALLING = "weak.shared::cluster.mbarrier::complete_tx::bytes"
STORE_AND_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def counting(dtype, *shape):
    return (np.arange(np.prod(shape)) % 251 + 1).astype(dtype).reshape(shape)


def start(count=1):
    """`%p0` picks thread 0, which sets up the mbarrier."""
    return f"""setp.eq.u32 %p0, %thread, 0; @%p0 mbarrier.init.shared::cta.b64 [{BARRIER}], {count};
        fence.mbarrier_init.release.cluster; fence.proxy.async; {CLUSTER_SYNC}"""


def expect(nbytes):
    return f"@%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], {nbytes};"


def load_box(tensor, corner):
    """The bytes that a load of one box puts in shared memory."""
    nbytes, coordinates = int(np.prod(tensor.box)) * tensor.array.itemsize, ", ".join(map(str, corner))
    body = f"""{start()} {expect(nbytes)}
        @%p0 cp.async.bulk.tensor.{len(corner)}d.{LOAD} [%shared], [%x, {{{coordinates}}}], [{BARRIER}];
        {wait_for(BARRIER)} {copy_words("out", nbytes, False)}"""
    return run(body, shared=SHARED, x=tensor, out=np.zeros(nbytes, np.uint8)).out


def box_of(array, box, corner):
    margin = 64
    padded = np.pad(array, [(8, 8)] * (array.ndim - 1) + [(margin, margin)])
    starts = [corner[0] + margin, *(start + 8 for start in corner[1:])]
    return padded[tuple(slice(start, start + length) for start, length in zip(starts, box, strict=True))[::-1]]


def test_cp_async_fills_with_zeros_and_lands_by_group():
    needs(8)
    body = """
        mad.lo.u32 %r9, %lane, 32, %shared; min.u32 %r8, %lane, 16;
        cp.async.cg.shared.global.L2::128B [%r9], [%my_x], 16, %r8; cp.async.commit_group;
        cp.async.ca.shared.global [%r9+16], [%my_x+8], 8; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.v2.u64 {%d0, %d1}, [%r9]; st.global.v2.u64 [%my_first], {%d0, %d1};
        cp.async.wait_all; ld.shared.u64 %d0, [%r9+16]; st.global.u64 [%my_second], %d0;
    """
    x = counting(np.uint8, 32, 16)
    got = run(body, shared=1024, x=x, first=np.zeros_like(x), second=np.zeros((32, 8), np.uint8))
    assert_array_equal(got.first, x * (np.arange(16) < np.arange(32)[:, None]))
    assert_array_equal(got.second, x[:, 8:])


def test_cp_async_signals_an_mbarrier():
    needs(9)
    body = f"""{start(64)} mad.lo.u32 %r9, %thread, 4, %shared;
        cp.async.ca.shared.global [%r9], [%my_x], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [{BARRIER}];
        {wait_for(BARRIER)} xor.b32 %r9, %r9, 128; ld.shared.u32 %r0, [%r9]; st.global.u32 [%my_out], %r0;"""
    x = counting(np.uint32, 64)
    assert_array_equal(run(body, threads=64, shared=SHARED, x=x, out=np.zeros_like(x)).out, np.roll(x, 32))


def test_mbarrier_phases():
    needs(9)
    test = f"mbarrier.test_wait.parity.shared::cta.b64 %p1, [{BARRIER}], {{}}; selp.u32 %r0, 1, 0, %p1;"
    probe = (test + "st.global.u32 [%out+{}], %r0;").format
    arrive = f"mbarrier.arrive.shared::cta.b64 %d0, [{BARRIER}];"
    body = start(2) + probe(0, 0) + probe(1, 4) + arrive + probe(0, 8) + arrive + probe(0, 12) + probe(1, 16)
    assert run(body, threads=1, shared=SHARED, out=np.zeros(5, np.uint32)).out.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("corner", [(16, 2), (-8, -3), (64, 12)])
def test_tensor_load_swizzles_and_fills_with_zeros(corner, span):
    needs(9)
    x, box = counting(np.uint16, 20, 72), ((span or 48) // 2, 16)
    assert_array_equal(load_box(Mapped(x, box, span), corner), swizzle_rows(box_of(x, box, corner), span))


@pytest.mark.parametrize("rank", [1, 3, 4, 5])
def test_tensor_load_of_each_rank(rank):
    needs(9)
    x, box, corner = counting(np.uint32, *(2, 3, 4, 5, 12)[-rank:]), (8, 3, 2, 2, 2)[:rank], (8, 3, -1, 1, 0)[:rank]
    assert_array_equal(load_box(Mapped(x, box), corner), box_of(x, box, corner).reshape(-1).view(np.uint8))


def test_tensor_load_rounds_to_tf32():
    needs(9)
    x = np.array([[1 + 2**-12, 1 + 3 * 2**-12, -1 - 3 * 2**-12, 7]], np.float32)
    got = load_box(Mapped(x, (4, 1), round_to_tf32=True), (0, 0)).view(np.uint32) >> 13 << 13
    assert got.view(np.float32).tolist() == [1, 1 + 2**-10, -1 - 2**-10, 7]


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("row_length", [16, 13])
def test_tensor_store_unswizzles_and_clips_to_16_bytes(row_length, span):
    needs(9)
    box = counting(np.uint16, 16, (span or 48) // 2)
    body = f"""{copy_words("image", box.nbytes, True)} fence.proxy.async; bar.sync 0; setp.eq.u32 %p0, %thread, 0;
        @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%out, {{8, 3}}], [%shared]; {STORE_AND_WAIT}"""
    expected = np.zeros((14, 24), np.uint16)
    out = Mapped(expected.copy(), box.shape[::-1], span, row_length=row_length)
    expected[3:, 8:16] = box[:11, :8]
    assert_array_equal(run(body, threads=64, shared=SHARED, image=swizzle_rows(box, span), out=out).out, expected)


def test_plain_bulk_copies_and_reductions():
    needs(9)
    body = f"""{start()} {expect(256)} @%p0 cp.async.bulk.{LOAD} [%shared], [%x], 256, [{BARRIER}];
        {wait_for(BARRIER)} @!%p0 ret;
        cp.async.bulk.global.shared::cta.bulk_group [%copy], [%shared], 256;
        cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%total], [%shared], 256;
        cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.tile.bulk_group [%bits, {{0}}], [%shared];
        {STORE_AND_WAIT}"""
    x, bits = counting(np.float32, 64), Mapped(np.ones(64, np.uint32), (64,))
    got = run(body, blocks=3, shared=SHARED, x=x, copy=np.zeros_like(x), total=np.ones_like(x), bits=bits)
    assert_array_equal(got.copy, x)
    assert_array_equal(got.total, 3 * x + 1)
    assert_array_equal(got.bits, 3 * x.view(np.uint32) + 1)


def test_multicast_reaches_each_block_of_the_cluster():
    needs(9)
    body = f"""{start()} {expect(256)} mov.u32 %r1, %cluster_ctarank; mad.lo.u32 %r2, %r1, 128, %shared; mov.u16 %h0, 3;
        @%p0 cp.async.bulk.tensor.2d.{LOAD}.multicast::cluster [%r2], [%x, {{0, %block}}], [{BARRIER}], %h0;
        {wait_for(BARRIER)} mad.lo.u32 %r2, %thread, 4, %shared; ld.shared.u32 %r0, [%r2];
        st.global.u32 [%my_out], %r0; {CLUSTER_SYNC}"""
    x = counting(np.uint32, 4, 32)
    out = run(body, 64, 4, SHARED, cluster=2, x=Mapped(x, (32, 1)), out=np.zeros(256, np.uint32)).out
    assert_array_equal(out.reshape(4, 64), x.reshape(2, 64).repeat(2, axis=0))


def test_a_store_to_another_block_signals_its_mbarrier():
    needs(9)
    body = f"""{start()} {expect(128)} mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1;
        mad.lo.u32 %r2, %thread, 4, %shared; mapa.shared::cluster.u32 %r3, %r2, %r1;
        mapa.shared::cluster.u32 %r4, %shared, %r1; st.async.{SIGNALLING}.b32 [%r3], %id, [%r4+8192];
        {wait_for(BARRIER)} ld.shared.u32 %r0, [%r2]; st.global.u32 [%my_out], %r0;"""
    out = run(body, 32, 4, SHARED, cluster=2, out=np.zeros(128, np.uint32)).out
    assert_array_equal(out, np.arange(128) ^ 32)


def test_blocks_of_a_cluster_share_memory_and_mbarriers():
    needs(9)
    body = f"""{start(32)} mov.u32 %r1, %cluster_ctarank; add.u32 %r1, %r1, 1; and.b32 %r1, %r1, 3;
        mad.lo.u32 %r2, %thread, 4, %shared; mapa.shared::cluster.u32 %r3, %r2, %r1;
        st.shared::cluster.u32 [%r3], %id; mapa.shared::cluster.u32 %r4, %shared, %r1;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r4+8192];
        W: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 %p1, [{BARRIER}], 0; @!%p1 bra W;
        ld.shared.u32 %r0, [%r2]; st.global.u32 [%my_out], %r0; {CLUSTER_SYNC}"""
    out = run(body, 32, 8, SHARED, cluster=4, out=np.zeros(256, np.uint32)).out
    assert_array_equal(out.reshape(2, 128), np.roll(np.arange(256).reshape(2, 128), 32, axis=1))

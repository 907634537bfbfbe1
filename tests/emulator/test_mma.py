"""The layouts of ldmatrix, stmatrix, mma.sync and wgmma, written out element by element."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.harness import copy_words, load_row, needs, needs_hopper, registers, run, store_row, swizzle_rows

pytestmark = pytest.mark.usefixtures("backend")

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def small_integers(kind, seed, *shape):
    """Values whose products and sums are exact in every format."""
    return np.random.default_rng(seed).integers(0 if kind == "u8" else -3, 4, shape).astype(DTYPES[kind])


def factor_fragments(matrix, rows):
    """Each thread's elements of a factor, of which each warp has `rows` rows. B is given as N x K."""
    run_length, tiles = max(1, 4 // matrix.itemsize), rows // 8
    fragments = np.empty((len(matrix) // rows * 32, rows * matrix.shape[1] // 32), matrix.dtype)
    for thread, i in np.ndindex(fragments.shape):
        register, lane = i // run_length, thread % 32
        row = thread // 32 * rows + lane // 4 + 8 * (register % tiles)
        fragments[thread, i] = matrix[row, (register // tiles * 4 + lane % 4) * run_length + i % run_length]
    return fragments


def accumulator_fragments(matrix, rows):
    tiles = rows // 8
    fragments = np.empty((len(matrix) // rows * 32, rows * matrix.shape[1] // 32), matrix.dtype)
    for thread, i in np.ndindex(fragments.shape):
        row = thread // 32 * rows + thread % 32 // 4 + 8 * (i // 2 % tiles)
        fragments[thread, i] = matrix[row, i // (2 * tiles) * 8 + thread % 4 * 2 + i % 2]
    return fragments


def tile_fragments(tiles, transposed):
    tiles = tiles.swapaxes(1, 2) if transposed else tiles
    return np.array([[tile[lane // 4, lane % 4 * 2 + i] for tile in tiles for i in (0, 1)] for lane in range(32)])


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, trans):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    body = f"""{copy_words("rows", 512, True)} bar.sync 0; mad.lo.s32 %r9, %lane, -16, %shared;
        ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {registers(count)}, [%r9+496];
        {store_row("out", count)}"""
    out = run(body, shared=512, rows=rows, out=np.zeros((32, 2 * count), np.uint16)).out
    assert_array_equal(out, tile_fragments(rows[::-1].reshape(4, 8, 8)[:count], trans))


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix(count, trans):
    needs(9)
    tiles = np.arange(64 * count, dtype=np.uint16).reshape(count, 8, 8)
    body = f"""{load_row("x", count)} mad.lo.u32 %r9, %lane, 16, %shared;
        stmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 [%r9], {registers(count)};
        bar.sync 0; {copy_words("out", tiles.nbytes, False)}"""
    assert_array_equal(run(body, shared=512, x=tile_fragments(tiles, trans), out=np.zeros_like(tiles)).out, tiles)


def test_movmatrix():
    tile = np.arange(64, dtype=np.uint16).reshape(1, 8, 8)
    body = load_row("x", 1) + "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0;" + store_row("x", 1)
    assert_array_equal(run(body, x=tile_fragments(tile, False)).x, tile_fragments(tile, True))


@pytest.mark.parametrize(
    ("m", "k", "types", "capability"),
    [
        (16, 8, "f32.f16.f16", (7, 5)),
        (16, 8, "f16.f16.f16", (7, 5)),
        (8, 16, "s32.s8.s8", (7, 5)),
        (16, 16, "f32.f16.f16", (8, 0)),
        (16, 8, "f32.bf16.bf16", (8, 0)),
        (16, 16, "f32.bf16.bf16", (8, 0)),
        (16, 4, "f32.tf32.tf32", (8, 0)),
        (16, 8, "f32.tf32.tf32", (8, 0)),
        (16, 16, "s32.u8.s8", (8, 0)),
        (16, 32, "s32.s8.u8", (8, 0)),
        (8, 4, "f64.f64.f64", (8, 0)),
        (16, 32, "f32.e4m3.e5m2", (8, 9)),
        (16, 4, "f64.f64.f64", (9, 0)),
        (16, 8, "f64.f64.f64", (9, 0)),
        (16, 16, "f64.f64.f64", (9, 0)),
    ],
)
def test_mma(m, k, types, capability):
    needs(*capability)
    result, left, right = types.split(".")
    a, b, c = small_integers(left, 0, m, k), small_integers(right, 1, 8, k), small_integers(result, 2, m, 8)
    buffers = {"a": factor_fragments(a, m), "b": factor_fragments(b, 8), "c": accumulator_fragments(c, m)}
    prefix, word = ("%d", 8) if result == "f64" else ("%r", 4)
    spans = {name: (buffers[name][0].nbytes // word, 8 * i, prefix) for i, name in enumerate(buffers)}
    body = "".join(load_row(name, *span) for name, span in spans.items())
    operands = ", ".join(registers(*spans[name]) for name in "cabc")
    body += f"mma.sync.aligned.m{m}n8k{k}.row.col.{types}.{result} {operands};" + store_row("c", *spans["c"])
    expected = a.astype(float) @ b.astype(float).T + c
    assert_array_equal(run(body, **buffers).c, accumulator_fragments(expected, m))


def shared_factor(matrix, span, transposed, start):
    """The bytes of a rows x K factor whose tiles lie well apart, and a descriptor for it when it lies at `start`."""
    width = (span or 16) // matrix.itemsize
    stored = matrix.T if transposed else matrix
    stored = np.pad(stored.view(f"u{matrix.itemsize}"), ((0, 0), (0, -stored.shape[1] % width)))
    down_step = 16 * (span or 16)
    across_step = down_step * (len(stored) // 8) + 1024
    image = np.zeros(across_step * (stored.shape[1] // width), np.uint8)
    for down, across in np.ndindex(len(stored) // 8, stored.shape[1] // width):
        tile = swizzle_rows(stored[8 * down :, width * across :][:8, :width], span)
        image[down * down_step + across * across_step :][: len(tile)] = tile
    leading, stride = (down_step, across_step) if transposed and not span else (across_step, down_step)
    descriptor = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[span] << 62
    return np.pad(image, (0, -len(image) % 1024)), descriptor


def wgmma(types, a, b, c, span, a_place="K", b_place="K", scales="1, 1", keeps=1):
    """One product for each 32 bytes of K. A factor's place is "K", "MN" or (for A) "registers"."""
    needs_hopper()
    a_image, a_descriptor = shared_factor(a, span, a_place == "MN", 0)
    b_image, b_descriptor = shared_factor(b, span, b_place == "MN", len(a_image))
    image, fragments = np.concatenate([a_image, b_image]), accumulator_fragments(c, 16)
    count, depth = fragments[0].nbytes // 4, 32 // a.itemsize
    options = "" if types.startswith("s32") else f", {scales}"
    if a.itemsize == 2:
        options += "".join(f", {int(place == 'MN')}" for place in (a_place, b_place) if place != "registers")
    products = "".join(
        f"""add.u64 %d1, %d0, {a_descriptor + 2 * step:#x}; add.u64 %d2, %d0, {b_descriptor + 2 * step:#x};
        wgmma.mma_async.sync.aligned.m64n{len(b)}k{depth}.{types} {registers(count, 8)},
            {registers(4) if a_place == "registers" else "%d1"}, %d2, %p0{options};"""
        for step in range(a.shape[1] // depth)
    )
    body = f"""{copy_words("image", len(image), True)} fence.proxy.async; bar.sync 0;
        {load_row("a", 4)} {load_row("c", count, 8)}
        bfe.u32 %r4, %shared, 4, 14; cvt.u64.u32 %d0, %r4; setp.ne.u32 %p0, {keeps}, 0;
        wgmma.fence.sync.aligned; {products} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {store_row("c", count, 8)}"""
    return run(body, threads=128, shared=len(image), image=image, a=factor_fragments(a, 16), c=fragments).c


def operands(types, n, steps=1):
    result, left, right = types.split(".")
    k = steps * 32 // np.dtype(DTYPES[left]).itemsize
    a, b, c = small_integers(left, 0, 64, k), small_integers(right, 1, n, k), small_integers(result, 2, 64, n)
    return a, b, c, a.astype(float) @ b.astype(float).T


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("places", [("K", "K"), ("MN", "MN"), ("registers", "MN")], ids="-".join)
def test_wgmma_descriptors(places, span):
    a, b, c, product = operands("f32.bf16.bf16", 128)
    assert_array_equal(wgmma("f32.bf16.bf16", a, b, c, span, *places), accumulator_fragments(product + c, 16))


@pytest.mark.parametrize("span", [64, 128])
def test_wgmma_steps_along_a_swizzled_row(span):
    a, b, c, product = operands("f32.f16.f16", 40, span // 32)
    assert_array_equal(wgmma("f32.f16.f16", a, b, c, span), accumulator_fragments(product + c, 16))


@pytest.mark.parametrize("a_place", ["K", "registers"])
@pytest.mark.parametrize("types", ["f16.f16.f16", "f32.tf32.tf32", "f32.e4m3.e5m2", "s32.s8.u8"])
def test_wgmma_types(types, a_place):
    a, b, c, product = operands(types, 24)
    assert_array_equal(wgmma(types, a, b, c, 32, a_place), accumulator_fragments(product + c, 16))


def test_wgmma_negates_and_overwrites():
    a, b, c, product = operands("f32.f16.f16", 8)
    assert_array_equal(wgmma("f32.f16.f16", a, b, c, 32, scales="-1, 1", keeps=0), accumulator_fragments(-product, 16))


def test_wgmma_truncates_tf32():
    a, b, c, product = operands("f32.tf32.tf32", 8)
    a, b = (x * np.float32(1 + 2**-11 - 2**-20) * np.float32(1 + 2**-13) for x in (a, b))
    assert_array_equal(wgmma("f32.tf32.tf32", a, b, c, 32), accumulator_fragments(product + c, 16))

"""Philox against NumPy's own and published vectors, the distributions by statistical tests, and the back ends alike."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import numbakern as nk
from numbakern.base.hardware import H100, T4
from numbakern.random.reference import argsort_in_place
from numbakern.random.stateless import philox
from tests.support.checks import guarded
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.memory import with_peak

on_host = pytest.mark.targets("numpy")
"""With a GPU, these run there too."""
everywhere = pytest.mark.targets("numpy", "sm_90")

SAMPLES, LEAST_P = 400_000, 1e-3


def numpys(seed):
    return np.random.Generator(np.random.Philox(seed))


@on_host
@pytest.mark.parametrize("seed", [2**70 + 5, [1, 2, 3], np.random.SeedSequence(4)])
def test_any_seed_is_read_as_numpy_does(backend, seed):
    assert float(nk.random.default_rng(seed).random()) == numpys(seed).random()


@pytest.mark.targets("numpy", "sm_90", "sm_75")
def test_doubles_are_numpys_over_calls_of_any_sizes(backend):
    ours, theirs = nk.random.default_rng(0), numpys(0)
    for size in (1, 2, None, 0, 3, (5, 7), 4079, 4080, 4081, 8161, (0, 3), 17001):
        np.testing.assert_array_equal(nk.asnumpy(ours.random(size)), theirs.random(size), strict=True)
        np.testing.assert_array_equal(nk.asnumpy(ours.uniform(-0.3, 7.1, size)), theirs.uniform(-0.3, 7.1, size))
    with guarded((4083,), np.float64) as out:
        assert ours.random(out=out) is out
    np.testing.assert_array_equal(nk.asnumpy(out), theirs.random(4083))


DRAWS = {
    "float32": (lambda rng, n: rng.random(n, np.float32), 0),
    "normal": (lambda rng, n: rng.normal(1, 2, n), 2e-14),
    "normal32": (lambda rng, n: rng.standard_normal(n, np.float32), 1e-5),
    "integers": (lambda rng, n: rng.integers(-100, 28, n, np.int8), 0),
    "wide": (lambda rng, n: rng.integers(-(2**62), 2**63, n), 0),
    "exponential": pytest.param(lambda rng, n: rng.exponential(3, n), 2e-14, marks=pytest.mark.exhaustive),
    "bool": pytest.param(lambda rng, n: rng.integers(0, 2, n, bool), 0, marks=pytest.mark.exhaustive),
    "words": pytest.param(lambda rng, n: rng.integers(2**64, size=n, dtype="u8"), 0, marks=pytest.mark.exhaustive),
    "permutation": pytest.param(lambda rng, n: rng.permutation(n), 0, marks=pytest.mark.exhaustive),
}


@pytest.mark.parametrize(("draw", "tolerance"), DRAWS.values(), ids=DRAWS)
def test_every_back_end_draws_the_same(backend, draw, tolerance):
    def run():
        rng = nk.random.default_rng(5)
        return [nk.asnumpy(call(rng, n)) for n in (1, 8163, 17003) for call in (draw, type(rng).random)]

    with nk.options(backend="numpy"):
        wants = run()
    for got, want in zip(run(), wants, strict=True):
        assert got.dtype == want.dtype
        assert np.abs(got - want).max() <= tolerance if tolerance else np.array_equal(got, want)


@everywhere
def test_each_replay_draws_new_numbers(backend):
    ours, theirs = nk.random.default_rng(1), numpys(1)
    replay = nk.capture(lambda: (ours.random(3), ours.random(6)))
    for _ in range(3):
        np.testing.assert_array_equal(np.concatenate([nk.asnumpy(x) for x in replay()]), theirs.random(9))
        assert float(ours.random()) == theirs.random()


@on_host
@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda rng: rng.random(SAMPLES, np.float32), stats.uniform()),
        (lambda rng: rng.standard_normal(SAMPLES), stats.norm()),
        (lambda rng: rng.standard_normal(SAMPLES, np.float32), stats.norm()),
        (lambda rng: rng.normal(np.full(SAMPLES, 3), [2]), stats.norm(3, 2)),
        (lambda rng: rng.lognormal(0, 0.5, SAMPLES), stats.lognorm(0.5)),
        (lambda rng: rng.exponential(3, SAMPLES), stats.expon(0, 3)),
        (lambda rng: rng.standard_exponential(SAMPLES, np.float32), stats.expon()),
        (lambda rng: rng.uniform([-1], 4, SAMPLES), stats.uniform(-1, 5)),
        (lambda rng: rng.integers(3 * 2**62, size=SAMPLES, dtype="u8"), stats.uniform(0, 3.0 * 2**62)),
    ],
)
def test_continuous_distributions(backend, draw, law):
    u = law.cdf(nk.asnumpy(draw(nk.random.default_rng(0))).astype(float))
    assert stats.kstest(u, "uniform").pvalue > LEAST_P
    assert stats.binomtest(int(((u < 1e-4) | (u > 1 - 1e-4)).sum()), SAMPLES, 2e-4).pvalue > LEAST_P
    pairs = np.histogram2d(u[::2], u[1::2], 16, [(0, 1)] * 2)[0]  # neighbours come from one pair of words
    assert stats.chisquare(pairs.ravel()).pvalue > LEAST_P


@on_host
@pytest.mark.parametrize(
    ("draw", "count"),
    [
        (lambda rng: rng.integers(7, size=SAMPLES), 7),
        (lambda rng: rng.integers(-128, 127, SAMPLES, np.int8, endpoint=True).view(np.uint8), 256),
        (lambda rng: rng.integers(3 * 2**62, size=SAMPLES, dtype="u8") % 3, 3),  # 64 bits would favour one of these
        (lambda rng: rng.integers([-5], np.full(SAMPLES, 6)) + 5, 11),
        (lambda rng: rng.integers([0], 2**64, SAMPLES, "u8") >> 60, 16),
        (lambda rng: rng.choice(9, SAMPLES), 9),
    ],
)
def test_integers_are_uniform(backend, draw, count):
    counts = np.bincount(nk.asnumpy(draw(nk.random.default_rng(0))).astype(int))
    assert len(counts) == count and stats.chisquare(counts).pvalue > LEAST_P


@on_host
def test_every_order_is_as_likely(backend):
    rng = nk.random.default_rng(0)
    orders, counts = np.unique([nk.asnumpy(rng.permutation(3)) for _ in range(600)], axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all() and len(counts) == 6 and stats.chisquare(counts).pvalue > LEAST_P


@on_host
def test_shuffles_move_whole_slices(backend):
    host = np.arange(60).reshape(3, 20)
    order = nk.asnumpy(nk.random.default_rng(0).permutation(20))
    np.testing.assert_array_equal(nk.asnumpy(nk.random.default_rng(0).permutation(host, 1)), host[:, order])
    for x, axis in ((nk.asarray(host), 1), (nk.asarray(host).T, 0), (host.copy(), -1), (host.T.tolist(), 0)):
        nk.random.default_rng(0).shuffle(x, axis)
        np.testing.assert_array_equal(nk.asnumpy(x), host[:, order] if axis else host.T[order])


@on_host
def test_choice(backend):
    rng, p = nk.random.default_rng(0), np.array([0.1, 0, 0.6, 0.3, 0])
    counts = np.bincount(nk.asnumpy(rng.choice(5, SAMPLES, p=p)), minlength=5)
    assert not counts[p == 0].any() and stats.chisquare(counts[p > 0], SAMPLES * p[p > 0]).pvalue > LEAST_P
    draws = np.array([nk.asnumpy(rng.choice(5, 3, replace=False, p=p)) for _ in range(300)])
    assert (np.sort(draws) == [0, 2, 3]).all()
    assert stats.chisquare(np.bincount(draws[:, 0])[[0, 2, 3]], 300 * p[p > 0]).pvalue > LEAST_P
    assert sorted(nk.asnumpy(rng.choice(np.arange(10, 30), (4, 5), replace=False)).flat) == list(range(10, 30))
    assert rng.choice(np.ones((2, 3, 4)), (5, 6), axis=1).shape == (2, 5, 6, 4) and rng.choice([1.5, 2]).shape == ()


@on_host
def test_a_small_sample_has_no_repeats_whatever_the_population(backend):
    rng = nk.random.default_rng(0)
    sample = nk.asnumpy(rng.choice(170_000, 10_000, replace=False))
    assert len(set(sample)) == 10_000
    assert min(stats.kstest(part / 170_000, "uniform").pvalue for part in (sample, sample[:500])) > LEAST_P
    assert len(set(rng.choice(10**15, 5, replace=False).tolist())) == 5


@on_host
def test_copies_go_on_from_the_same_place_and_children_do_not(backend):
    rng = nk.random.default_rng(0)
    rng.random(3)
    twins = copy.deepcopy(rng), pickle.loads(pickle.dumps(rng)), nk.random.default_rng(rng)
    assert len({float(each.random()) for each in twins}) == 1
    for ours, theirs in zip(rng.spawn(2), numpys(0).spawn(2), strict=True):
        assert float(ours.random()) == theirs.random()
    assert float(nk.random.default_rng().random()) != float(nk.random.default_rng().random())


@on_host
@pytest.mark.parametrize(
    "call",
    [
        lambda rng: rng.random(-1),
        lambda rng: rng.random(2.5),
        lambda rng: rng.random(3, np.float16),
        lambda rng: rng.random(3, out=np.empty(4)),
        lambda rng: rng.random(out=np.empty(4, np.float32)),
        lambda rng: rng.normal(0, -1),
        lambda rng: rng.normal(0, [1, -1]),
        lambda rng: rng.normal([0, 1], 1, 3),
        lambda rng: rng.normal(np.zeros((2, 3)), 1, 3),
        lambda rng: rng.normal(1j),
        lambda rng: rng.uniform(1, 0),
        lambda rng: rng.uniform(0, np.inf),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers([1, 5], 5),
        lambda rng: rng.integers(0, 257, dtype=np.uint8),
        lambda rng: rng.integers(-1, 2, dtype=np.uint8),
        lambda rng: rng.integers(5, dtype=float),
        lambda rng: rng.choice(0),
        lambda rng: rng.choice(2.5),
        lambda rng: rng.choice(3, 4, replace=False),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: rng.choice(3, p=[0.5, 0.5]),
        lambda rng: rng.choice(2, 2, False, [1, 0]),
        lambda rng: rng.shuffle((1, 2)),
    ],
)
def test_errors_are_numpys(backend, call):
    with pytest.raises((TypeError, ValueError, OverflowError)) as theirs:
        call(numpys(0))
    with pytest.raises(theirs.type):
        nk.asnumpy(call(nk.random.default_rng(0)))


def test_the_stateless_philox_gives_random123s_known_answer():
    assert philox(0, 0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@nk.elementwise
def both_at(seed, index):
    return nk.random.uniform_at(seed, index), nk.random.normal_at(seed, index)


@everywhere
def test_a_function_of_yours_draws_what_python_does(backend):
    indices = np.array([0, 1, 2**32, 2**63 - 1, -1])
    for seed in (0, 2**40 + 3, -7):
        uniform, normal = both_at(seed, indices)
        np.testing.assert_array_equal(uniform, [nk.random.uniform_at(seed, i) for i in indices], strict=True)
        np.testing.assert_allclose(normal, [nk.random.normal_at(np.int64(seed), int(i)) for i in indices], atol=1e-14)


@on_host
def test_stateless_numbers_are_independent(backend):
    counting = np.arange(SAMPLES)
    for uniform, normal in (both_at(3, counting), both_at(counting, 3)):
        assert min(stats.kstest(uniform, "uniform").pvalue, stats.kstest(normal, "norm").pvalue) > LEAST_P
        for first, second in ((uniform, np.abs(normal)), (uniform[1:], uniform[:-1])):
            assert stats.pearsonr(first, second).pvalue > LEAST_P


@pytest.mark.parametrize("card", [H100, pytest.param(T4, marks=pytest.mark.exhaustive)])
def test_compiles_cleanly(card):
    with nk.options(backend="numpy"):
        rng = nk.random.default_rng(0)
        _, fill = compiled(card, rng.standard_normal, 10**6, np.float32)
        assert set(float64_arithmetic(fill)) <= (set() if card.slow_float64 else {"fma.rz.f64"})
        assert len(compiled(card, rng.standard_normal, 10**6)) == 2


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    got = nk.random.default_rng(0).integers(256, size=2**32 + 100, dtype=np.uint8)[-100:]
    words = np.random.Philox(0).advance(2**30).random_raw(100)
    np.testing.assert_array_equal(nk.asnumpy(got), words >> 56)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("count", [2**32 + 1, 10**12, 2**60 - 1, 2**60, 2**63 - 5])
def test_with_no_gpu_wide_integers_are_the_exact_product(backend, count):
    words = np.random.Philox(5).random_raw(4000).reshape(-1, 2).tolist()
    expected = [((high << 64) + low) * count >> 128 for high, low in words]
    assert nk.random.default_rng(5).integers(count, size=2000).tolist() == expected


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("count", [1, 1000, 2**32, 10**12, 2**63 - 5])
def test_with_no_gpu_a_large_draw_of_integers_is_the_small_ones_in_a_row(backend, count):
    rng = nk.random.default_rng(5)
    parts = [nk.asnumpy(rng.integers(-7, count - 7, 20_000)) for _ in range(7)]
    whole = nk.random.default_rng(5).integers(-7, count - 7, 140_000)
    np.testing.assert_array_equal(nk.asnumpy(whole), np.concatenate(parts))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("population", [60_000, 10**6, 10**15])
def test_a_hash_table_finds_the_sample_that_sorting_does(backend, monkeypatch, population):
    hashed = nk.asnumpy(nk.random.default_rng(0).choice(population, 40_000, replace=False))
    monkeypatch.setattr("numbakern.random.generator._LEAST_DRAWS", 10**6)
    np.testing.assert_array_equal(
        hashed, nk.asnumpy(nk.random.default_rng(0).choice(population, 40_000, replace=False))
    )
    assert len(set(hashed)) == 40_000


@on_host
@pytest.mark.parametrize("size", [100, 2**16, 300_001])
def test_a_permutation_is_the_order_of_the_streams_words(backend, size):
    found = nk.asnumpy(nk.random.default_rng(5).permutation(size))
    np.testing.assert_array_equal(found, np.argsort(np.random.Philox(5).random_raw(size), stable=True))


def test_keys_that_tie_in_their_high_bits_are_ordered_by_their_low_ones(rng):
    keys = rng.integers(2**34, size=70_000, dtype=np.uint64) & ~np.uint64(0xFFF)
    expected = np.argsort(keys, stable=True)
    argsort_in_place(keys)
    np.testing.assert_array_equal(keys, expected)


@pytest.mark.targets("numpy", gpu=False)
def test_with_no_gpu_a_permutation_takes_under_twice_its_memory(backend):
    order, peak = with_peak(lambda: nk.random.default_rng(0).permutation(500_000))
    assert peak < 2 * order.nbytes

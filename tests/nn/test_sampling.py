"""`sample`: its meaning against transformers' warpers, and the very same tokens from the kernel."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100, T4
from numbakern.call.explain import program_of
from numbakern.nn.sampling import reference
from tests.support.checks import guarded, wide
from tests.support.compiling import compiled

exhaustive = pytest.mark.exhaustive
BELOW_ONE = np.nextafter(1, 0)
SETTINGS = [
    {},
    {"temperature": 0.3, "top_k": 20},
    {"top_p": 0.7},
    {"temperature": 2.5, "min_p": 0.2},
    {"temperature": 1.3, "top_k": 60, "top_p": 0.9, "min_p": 0.01},
]


def on_numpy(logits, uniform, **settings):
    with nk.options(backend="numpy"):
        return nk.sample(logits, uniform, **settings)


def drawn(logits, uniforms, dtype=np.float32, **settings):
    """The tokens of one row of logits for each of `uniforms`, which must be those of the `numpy` back end."""
    logits = np.tile(np.array(logits, dtype), (len(uniforms), 1))
    tokens = nk.asnumpy(nk.sample(logits, np.array(uniforms, np.float64), **settings))
    np.testing.assert_array_equal(tokens, on_numpy(logits, uniforms, **settings))
    return tokens.tolist()


def mixed_settings(rng, batch):
    return {
        "temperature": rng.choice(np.float32([0, 0.6, 1, 1.7]), batch, p=[0.1, 0.3, 0.3, 0.3]),
        "top_k": rng.choice([0, 1, 7, 250, 10**12], batch),
        "top_p": rng.choice([0, 0.3, 0.95, 1], batch),
        "min_p": rng.choice(np.float32([0, 0, 0.03]), batch),
    }


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("dtype", [nk.bfloat16, np.float32, np.float64])
def test_it_keeps_what_transformers_keeps(rng, monkeypatch, dtype, settings):
    """Each token that is kept is drawn by the middle of its interval. bfloat16 has ties at both thresholds."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sort = torch.sort  # which of the tied tokens top-p drops is settled only by a stable sort
    monkeypatch.setattr(torch, "sort", lambda *args, **keywords: sort(*args, stable=True, **keywords))
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for logits in (10 + rng.standard_normal((4, 1, 700))).astype(dtype):
        scores = torch.from_numpy(wide(logits))
        for name, value in settings.items():
            scores = getattr(transformers, warpers[name] + "LogitsWarper")(value)(None, scores)
        p = scores.softmax(-1).numpy()[0]
        kept = np.flatnonzero(p)
        uniform = (p.cumsum() - p / 2)[kept]
        np.testing.assert_array_equal(on_numpy(np.broadcast_to(logits, (len(kept), 700)), uniform, **settings), kept)


def test_weights_are_as_exact_as_float32():
    x = np.linspace(-10, 0, 10001, dtype=np.float32)[None]
    np.testing.assert_allclose(reference._weights(x, 0.0, np.float32(1), 2.0**40), 2 ** (wide(x) + 40), rtol=3e-7)


def test_a_row_is_unaffected_by_the_others(rng):
    logits, uniform, settings = rng.standard_normal((200, 300)).round(1), rng.random(200), mixed_settings(rng, 200)
    alone = [on_numpy(logits[[i]], uniform[[i]], **{k: v[i] for k, v in settings.items()})[0] for i in range(200)]
    np.testing.assert_array_equal(on_numpy(logits, uniform, **settings), alone)


@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [
        (np.float32, 1200),
        (nk.bfloat16, 1031),
        pytest.param(np.float16, 1600, marks=exhaustive),
        pytest.param(np.float64, 600, marks=exhaustive),
    ],
)
def test_the_kernel_draws_the_same_tokens(backend, rng, dtype, vocabulary):
    logits, uniform, settings = 3 * rng.standard_normal((32, vocabulary)), rng.random(32), mixed_settings(rng, 32)
    logits[::3], logits[1::4, ::2], logits[::5] = logits[::3].round(), -np.inf, logits[::5] - 40
    logits = logits.astype(dtype)
    with guarded((32,), np.int64) as tokens:
        nk.sample(logits, uniform, out=tokens, **settings)
    np.testing.assert_array_equal(nk.asnumpy(tokens), on_numpy(logits, uniform, **settings))


@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 0}], ids=str)
def test_a_row_that_is_split_among_blocks(backend, rng, settings):
    logits, uniform = rng.standard_normal((2, 17000), np.float32), rng.random(2)
    logits[1] = logits[1].round(1)
    assert len(nk.explain(nk.sample, logits, uniform, **settings).launches) >= 3
    np.testing.assert_array_equal(nk.sample(logits, uniform, **settings), on_numpy(logits, uniform, **settings))


def test_more_tiles_than_a_block_has_threads(backend):
    logits = np.full(262148, -np.inf)
    logits[[3, 700, 1100, 262147]] = 0
    assert drawn(logits, [0.4, 0.9], top_p=0.7) == [1100, 262147]


def test_the_running_probability_must_exceed_uniform(backend):
    uniforms = [0, np.nextafter(0.25, 0), 0.25, 0.5, BELOW_ONE, 1]
    assert drawn([-np.inf, 5, 5, -1e30, 5, 5, -np.inf, -1e9], uniforms) == [1, 1, 2, 4, 5, 5]


def test_ties(backend):
    logits, uniforms = [1, 0, 1, -0.0, 1, 1, -3, 0], np.linspace(0, 1, 17)
    assert set(drawn(logits, uniforms, top_k=1)) == {0, 2, 4, 5}
    assert set(drawn(logits, uniforms, top_k=5)) == {0, 1, 2, 3, 4, 5, 7}
    assert set(drawn(logits, uniforms, top_k=1, top_p=0.5)) == {4, 5}
    assert set(drawn(logits, uniforms, top_p=0)) == {5}
    assert set(drawn(logits, uniforms, min_p=1)) == {0, 2, 4, 5}


def test_extreme_logits_and_temperatures(backend):
    assert drawn([0, np.inf, 3e38, np.inf], [0, 0.49, 0.5], top_p=0.9) == [1, 1, 3]
    assert drawn([-3e38, -np.inf, -3e38, -3.1e38], [0, 0.5, 1], top_k=3) == [0, 2, 2]
    assert drawn([1, 1.0000001, 0, -np.inf], [0, 1], temperature=1e-300) == [1, 1]
    assert drawn([1, 2, 0, -np.inf], [0, 0.5, 1], temperature=1e300) == [0, 1, 2]
    assert drawn([1, 2, 0, -np.inf], [0, 1], temperature=1e300, top_k=2) == [0, 1]


def test_a_temperature_of_zero_is_argmax(backend):
    logits = np.float32([[1, 7, 7, 0], [np.inf, 0, np.nan, -np.nan], [-np.inf] * 4, [-0.0, 0, -1, -1]])
    for temperature in (0, np.zeros(4)):
        tokens = nk.sample(logits, np.full(4, 0.9), temperature=temperature, top_p=0.1)
        np.testing.assert_array_equal(tokens, logits.argmax(axis=1))


@pytest.mark.parametrize("row", [[0, np.nan, 1, 2], [-np.inf] * 4])
@pytest.mark.parametrize("where", ["numpy", None])
def test_a_row_with_no_distribution_is_an_error(backend, row, where):
    with nk.options(backend=where or backend), pytest.raises(ValueError, match=r"logits has a NaN, .* in row 1;"):
        nk.sample(np.float32([[0, 1, 2, 3], row]), [0.5, 0.5])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("uniform", value) for value in (-0.1, 1.5, np.nan)],
        *[("temperature", value) for value in (-1.0, np.inf)],
        *[("top_k", value) for value in (-1, -(2**32))],
        ("top_p", 1.01),
        ("min_p", np.nan),
    ],
)
def test_settings_out_of_range(backend, name, value):
    for place in (np.asarray, nk.asarray):
        with pytest.raises(ValueError, match=f"{name} is out of range in row 2;"):
            nk.sample(np.zeros((3, 4), np.float32), **{"uniform": [0.5] * 3, name: place(np.array([1, 1, value]))})
            nk.synchronize()
    if name != "uniform":
        with pytest.raises(ValueError, match=f"{name} is {value}; expected"):
            nk.sample(np.zeros((3, 4), np.float32), [0.5] * 3, **{name: value})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros(4)}, ValueError, "logits has shape"),
        ({"logits": np.zeros((2, 0))}, ValueError, "logits has shape"),
        ({"logits": np.zeros((2, 4), int)}, TypeError, "logits has dtype"),
        ({"uniform": np.zeros(3)}, ValueError, "uniform has shape"),
        ({"uniform": None}, TypeError, "uniform is None"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0"),
        ({"top_k": np.ones(2)}, TypeError, "top_k has dtype"),
        ({"top_p": True}, TypeError, "top_p is True"),
        ({"min_p": np.zeros((2, 1))}, ValueError, "min_p has shape"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        on_numpy(**{"logits": np.zeros((2, 4)), "uniform": np.zeros(2)} | change)


def test_one_graph_serves_every_step(backend, rng):
    logits, uniform, settings = rng.standard_normal((6, 400), np.float32), rng.random(6), mixed_settings(rng, 6)
    given = {name: nk.asarray(x) for name, x in {"logits": logits, "uniform": uniform, **settings}.items()}
    tokens = nk.empty((6,), np.int64)
    graph = nk.capture(lambda: nk.sample(**given, out=tokens))
    for _ in range(2):
        step = {"uniform": rng.random(6), **mixed_settings(rng, 6)}
        for name, values in step.items():
            given[name][...] = values
        graph()
        np.testing.assert_array_equal(nk.asnumpy(tokens), on_numpy(logits, **step))


def test_one_row_takes_many_multiprocessors():
    program = program_of(nk.sample, (np.empty((1, 151936), np.float32), np.zeros(1)), {"top_p": 0.9}, H100)
    assert all(np.prod(launch.geometry.grid) >= 16 for launch in program.launches[:-1])


@pytest.mark.parametrize("card", [H100, pytest.param(T4, marks=exhaustive)], ids=lambda card: card.name)
def test_it_compiles_without_spills(card):
    assert compiled(card, nk.sample, np.empty((1, 151936), np.float32), np.zeros(1))


@exhaustive
def test_compute_capability_7_5(rng):
    with nk.options(backend="emulator:sm_75"):
        drawn(rng.standard_normal(17000), [0.3], top_k=50, top_p=0.9)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "vocabulary"), [(1, 151936), (40, 151936), (300, 20000), (70000, 8)])
def test_large_calls(rng, batch, vocabulary):
    logits, uniform = 2 * rng.standard_normal((batch, vocabulary), np.float32), rng.random(batch)
    for settings in ({"top_p": 0.9}, mixed_settings(rng, batch)):
        np.testing.assert_array_equal(nk.sample(logits, uniform, **settings), on_numpy(logits, uniform, **settings))

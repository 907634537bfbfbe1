"""Everyday NumPy scripts give NumPy's results when their data is an `Array`, and lend only what is listed.

Each takes `port`, which is `nk.asarray` or does nothing, and mixes in host arrays, lists and NumPy's generator.
"""

import math
from collections import Counter

import numpy as np
import pytest

import numbakern as nk
from numbakern.arrays import lending

pytestmark = pytest.mark.filterwarnings("ignore::numbakern.LendingWarning", "ignore:you are shuffling")


def k_means(port, rng):
    X = port(np.concatenate([rng.normal(c, 1, (40, 2)) for c in (-4, 0, 4)]))
    centres = X[rng.choice(len(X), 1)]
    for _ in range(2):
        d2 = np.min([((X - c) ** 2).sum(1) for c in centres], axis=0)
        centres = np.vstack([centres, X[rng.choice(len(X), p=d2 / d2.sum())]])
    for _ in range(10):
        labels = np.linalg.norm(X[:, None] - centres, axis=2).argmin(1)
        moved = np.zeros((3, 2))
        for k in range(3):
            if np.any(labels == k):
                moved[k] = X[labels == k].mean(0)
        if np.allclose(moved, centres):
            break
        centres = np.array([X[labels == k].mean(axis=0) for k in range(3)])
    inertia = sum(((X[labels == k] - centres[k]) ** 2).sum() for k in range(3))
    return centres[labels], np.bincount(labels, minlength=3), f"{inertia:8.3f}"


def pca(port, rng):
    X = port(rng.normal(size=(60, 5)) @ rng.normal(size=(5, 5)))
    X -= X.mean(axis=0)
    values, vectors = np.linalg.eigh(np.cov(X.T))
    order = values.argsort()[::-1]
    values, vectors = values[order], vectors[:, order]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), range(5)])
    k = np.searchsorted(np.cumsum(values) / values.sum(), 0.9) + 1
    U, S, Vt = np.linalg.svd(X, full_matrices=False)
    return X.dot(vectors[:, :k]), U[:, :k] @ np.diag(S[:k]) @ Vt[:k], f"{k:d} parts, {values[0] / sum(values):.1%}"


def logistic_regression(port, rng):
    X = rng.normal(size=(96, 4))
    y = (X @ [1, -2, 0, 1] + rng.normal(size=96) > 0).astype(int)
    X = port(X)
    X = np.hstack([np.ones((len(X), 1)), (X - X.mean(0)) / X.std(0)])
    w, losses = np.zeros(X.shape[1]), []
    for _ in range(3):
        for batch in np.array_split(rng.permutation(len(X)), 3):
            p = 1 / (1 + np.exp(-X[batch] @ w))
            w -= 0.5 * X[batch].T @ (p - y[batch]) / len(batch)
        p = np.clip(1 / (1 + np.exp(-X.dot(w))), 1e-9, 1 - 1e-9)
        losses.append(-np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)))
        if len(losses) > 1 and abs(losses[-1] - losses[-2]) < 1e-6:
            break
    confusion = np.zeros((2, 2), int)
    np.add.at(confusion, (y, (p > 0.5).astype(int)), 1)
    return w, np.array(losses), np.argmin(losses), min(losses), confusion, f"{((p > 0.5) == y).mean():.1%}"


def rolling_statistics(port, rng):
    prices = port(100 * np.exp(rng.normal(0, 0.01, 120).cumsum()))
    returns = np.diff(np.log(prices), prepend=np.nan)
    returns[[7, 30]] = np.nan
    last = np.maximum.accumulate(np.where(np.isnan(returns), 0, np.arange(len(returns))))
    windows = np.lib.stride_tricks.sliding_window_view(returns[last], 10)
    volatility = np.full(len(prices), np.nan)
    volatility[9:] = np.nanstd(windows, axis=1, ddof=1) * np.sqrt(252)
    smooth = np.convolve(prices, np.ones(5) / 5, mode="valid")
    ema = np.empty_like(prices)
    ema[0] = prices[0]
    for t in range(1, 12):
        ema[t] = 0.9 * ema[t - 1] + 0.1 * prices[t]
    drawdown = 1 - prices / np.maximum.accumulate(prices)
    end = drawdown.argmax()
    return volatility, smooth, ema[:12], prices[:end].argmax(), np.nanpercentile(returns, [5, 95]), np.gradient(prices)


def monte_carlo(port, rng):
    z = port(rng.standard_normal((200, 8)))
    z = np.concatenate((z, -z))
    paths = 100 * np.exp(np.cumsum(0.001 + 0.05 * z, axis=1))
    paths = np.insert(paths, 0, 100, axis=1)
    cash = np.maximum(100 - paths[:, -1], 0)
    for t in range(7, 4, -1):
        itm = paths[:, t] < 100
        fit = np.polyfit(paths[itm, t], cash[itm], 2)
        stop = np.where(itm)[0][100 - paths[itm, t] > np.polyval(fit, paths[itm, t])]
        cash[stop] = 100 - paths[stop, t]
    error = cash.std(ddof=1) / math.sqrt(cash.size)
    return (
        round(cash.mean(), 3),
        max(error, 0.01),
        np.histogram(cash, bins=6, density=True),
        (paths > 110).any(1).mean(),
    )


def mlp(port, rng):
    X, y = port(rng.normal(size=(48, 6)).astype(np.float32)), port(rng.integers(3, size=48))
    params = {"W1": rng.normal(size=(6, 8)) * 0.3, "b1": np.zeros(8), "W2": rng.normal(size=(8, 3)) * 0.3}
    moments = {name: np.zeros_like(value) for name, value in params.items()}
    for _ in range(3):
        h = np.maximum(0, X @ params["W1"] + params["b1"])
        h *= (rng.random(h.shape) < 0.8) / 0.8
        scores = h @ params["W2"]
        probs = np.exp(scores - np.max(scores, axis=1, keepdims=True))
        probs /= np.sum(probs, axis=1, keepdims=True)
        loss = -np.sum(np.eye(3)[y] * np.log(probs)) / len(y)
        probs[range(len(y)), y] -= 1
        dh = np.dot(probs, params["W2"].T)
        dh[h <= 0] = 0
        grads = {"W1": X.T @ dh, "b1": dh.sum(0), "W2": h.T @ probs}
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        for name, g in grads.items():
            moments[name] = 0.9 * moments[name] + g * min(1.0, 5 / norm)
            params[name] -= 0.1 * moments[name]
    return loss, *params.values(), [["cat", "dog", "eel"][i] for i in scores.argmax(1)[:4]]


def gaussian_mixture(port, rng):
    X = port(np.r_[rng.normal(-2, 1, (30, 2)), rng.normal(2, 1, (30, 2))])
    means, covs, weights = X[[0, -1]], np.array([np.eye(2)] * 2), np.full(2, 0.5)
    before = -np.inf
    for _ in range(4):
        d = X[:, None, :] - means
        distances = np.einsum("nki,kij,nkj->nk", d, np.linalg.inv(covs), d)
        log_p = np.log(weights) - 0.5 * (distances + np.linalg.slogdet(covs)[1])
        total = np.logaddexp.reduce(log_p, axis=1)
        resp = np.exp(log_p - total[:, np.newaxis])
        weights, means = resp.mean(0), resp.T @ X / resp.sum(0)[:, None]
        for k in range(2):
            covs[k] = np.cov(X, rowvar=False, aweights=resp[:, k], bias=True)
            covs[k].flat[::3] += 1e-6
        if np.isclose(total.sum(), before):
            break
        before = total.sum()
    return means, covs, weights


def hidden_markov_model(port, rng):
    A, B = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.ones(4), 3)
    A, B, obs = port(A), port(B), port(rng.integers(4, size=8))
    delta, back = np.log(B[:, obs[0]] / 3), np.zeros((len(obs), 3), int)
    alpha = np.zeros((len(obs), 3))
    alpha[0] = B[:, obs[0]] / 3
    for t, o in enumerate(obs[1:], 1):
        alpha[t] = alpha[t - 1] @ A * B[:, o]
        scores = delta[:, None] + np.log(A)
        back[t], delta = scores.argmax(0), scores.max(0) + np.log(B[:, o])
    path = [np.argmax(delta)]
    for t in range(len(obs) - 1, 0, -1):
        path.insert(0, back[t, path[0]])
    return alpha, np.array(path), B[path, obs], "".join("abc"[s] for s in path)


def kalman_filter(port, rng):
    zs = port(np.arange(6.0) + rng.normal(size=6))
    F, H, x, P = np.array([[1, 1], [0, 1.0]]), np.array([[1.0, 0]]), np.zeros(2), np.eye(2) * zs.var()
    track = []
    for z in zs:
        x, P = F @ x, F @ P @ F.T + np.diag([0.1, 0.1])
        K = P @ H.T @ np.linalg.inv(H @ P @ H.T + 1)
        x = x + K @ (np.array([z]) - H @ x)
        P = (np.eye(2) - K @ H).dot(P)
        track.append(x.copy())
    return np.asarray(track), np.stack(track)[:, 0], np.trace(P), np.sqrt(np.diag(P))


def pagerank(port, rng):
    edges = port(rng.integers(20, size=(70, 2)))
    edges = np.unique(edges[edges[:, 0] != edges[:, 1]], axis=0)
    src, dst = edges.T
    n = edges.max() + 1
    degree, rank = np.bincount(src, minlength=n), np.ones(n) / n
    for _ in range(5):
        rank = 0.15 / n + 0.85 * (np.bincount(dst, rank[src] / degree[src], n) + rank[degree == 0].sum() / n)
    A = np.zeros((n, n))
    A[src, dst] = 1
    best = sorted(range(n), key=lambda i: -rank[i])[:3]
    return rank, A, best, {i: f"{r:.3f}" for i, r in zip(np.argsort(-rank), np.sort(rank)[::-1], strict=True)}[best[0]]


def conjugate_gradients(port, rng):
    M = port(rng.normal(size=(8, 8)))
    A, b = M.T @ M + 8 * np.identity(8), rng.normal(size=8)
    x = np.zeros_like(b)
    r = b - A.dot(x)
    p, old = r.copy(), np.dot(r, r)
    while np.sqrt(old) > 1e-10:
        alpha = old / (p @ A @ p)
        x += alpha * p
        r -= alpha * (A @ p)
        new = np.inner(r, r)
        p, old = r + new / old * p, new
    np.testing.assert_allclose(A @ x, b)
    return x


def heat_equation(port, rng):
    x = port(np.linspace(0, 1, 12))
    X, Y = np.meshgrid(x, x, indexing="ij")
    u, dx = np.exp(-20 * ((X - 0.5) ** 2 + (Y - 0.5) ** 2)), x[1] - x[0]
    dt, t = 0.2 * dx**2, 0.0
    for _ in range(int(0.006 / dt)):
        u[1:-1, 1:-1] += dt / dx**2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u[0, :] = u[-1, :] = 0
        u[:, [0, -1]] = u[:, [1, -2]]
        t += dt
    gx, gy = np.gradient(u, dx)
    return (
        t,
        np.hypot(gx, gy),
        np.trapezoid(np.trapezoid(u, x), dx=dx),
        np.unravel_index((u * X * Y**2).argmax(), u.shape),
    )


def image_filters(port, rng):
    image = port(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
    gray = np.dot(image[..., :3], [0.299, 0.587, 0.114]).astype(np.uint8)
    cdf = np.histogram(gray.flatten(), 256, [0, 256])[0].cumsum()
    equal = ((cdf - cdf.min()) * 255 / np.ptp(cdf)).astype("uint8")[gray]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(equal, 1, mode="reflect"), (3, 3))
    edges = np.einsum("ijkl,kl->ij", windows, np.outer([1, 2, 1], [1, 0, -1]))
    marked = image.copy()
    marked[np.abs(edges) > 300] = [255, 0, 0]
    rows, columns = np.nonzero(gray > 200)
    crop = marked[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1, ::-1]
    return (
        crop,
        np.median(windows, axis=(2, 3)),
        gray.reshape(6, 2, 8, 2).max(axis=(1, 3)),
        np.uint8(np.clip(edges, 0, 255)),
    )


def spectra(port, rng):
    t = np.arange(256) / 128
    x = port(np.sin(2 * np.pi * 20 * t) + rng.normal(0, 0.3, 256))
    frames = np.stack([x[i : i + 64] * np.hanning(64) for i in range(0, 193, 32)])
    power, freqs = (np.abs(np.fft.rfft(frames)) ** 2).mean(0), np.fft.rfftfreq(64, 1 / 128)
    X = np.fft.fft(x)
    X[np.fft.fftfreq(x.size) < 0] = 0
    analytic = np.fft.ifft(2 * X)
    peaks = np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] > power[2:])) + 1
    return (
        freqs[power.argmax()],
        freqs[peaks],
        10 * np.log10(power),
        np.unwrap(np.angle(analytic)),
        np.correlate(x, x, "full"),
    )


def group_by(port, rng):
    keys, values = port(rng.integers(5, size=60) * 10), port(rng.exponential(size=60))
    groups, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    order = np.argsort(keys, kind="mergesort")
    starts = np.r_[0, np.cumsum(counts)[:-1]]
    medians = [np.median(part) for part in np.split(values[order], starts[1:])]
    table = {g: values[keys == g].max() for g in groups}
    names = np.array(["low", "mid", "high"])[np.digitize(values, [0.5, 1.5])]
    grade = np.select([values < 0.5, values < 1.5], [0, 1], default=2)
    means, size = np.add.reduceat(values[order], starts) / counts, np.where(values > 1, "big", "small")
    return means[inverse], medians, table[20], values[names == "low"], grade, Counter(keys)[10], size.tolist()


def bootstrap(port, rng):
    a, b = port(rng.normal(size=30)), port(rng.normal(0.5, size=30))
    means = [np.mean(rng.choice(a, size=len(a))) for _ in range(10)]
    low, high = np.percentile(a[rng.integers(0, 30, (50, 30))].mean(axis=1), [2.5, 97.5])
    pooled, count = np.append(a, b), 0
    for _ in range(3):
        rng.shuffle(pooled)
        count += abs(pooled[:30].mean() - pooled[30:].mean()) >= 0.1
    return np.std(means), f"[{low:.3f}, {high:.3f}]", count / 3, rng.normal(a.mean(), a.std(), 3), rng.permutation(a)


def n_body(port, rng):
    pos, vel, mass = port(rng.normal(size=(10, 3))), np.zeros((10, 3)), rng.random(10)
    for _ in range(3):
        d = pos[None] - pos[:, None]
        r = np.sqrt((d**2).sum(-1))
        np.fill_diagonal(r, np.inf)
        vel += 0.01 * (d * (mass / r**3)[..., None]).sum(1)
        pos += 0.01 * vel
        pos %= 5
    i, j = np.triu_indices(len(pos), 1)
    return (
        -np.sum(mass[i] * mass[j] / r[i, j]),
        np.cross(pos, vel).sum(0),
        np.average(pos, axis=0, weights=mass),
        r[np.triu_indices_from(r, 1)],
    )


def mandelbrot(port, rng):
    y, x = np.ogrid[-1:1:12j, -2:1:16j]
    c = port(x + y * 1j)
    z, steps, alive = np.zeros_like(c), np.zeros(c.shape, int), np.ones(c.shape, bool)
    for i in range(6):
        z[alive] = z[alive] ** 2 + c[alive]
        escaped = (abs(z) > 2) & alive
        steps[escaped] = i
        alive &= ~escaped
    return steps, z, (z * z.conj()).real


def game_of_life(port, rng):
    board = port(rng.random((10, 10)) < 0.4)
    for _ in range(3):
        around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        board = (around == 3) | (board & (around == 2))
    return np.argwhere(board), np.count_nonzero(board), "".join("#" if cell else "." for cell in board[0])


SCRIPTS = [
    k_means,
    pca,
    logistic_regression,
    rolling_statistics,
    monte_carlo,
    mlp,
    gaussian_mixture,
    hidden_markov_model,
    kalman_filter,
    pagerank,
    conjugate_gradients,
    heat_equation,
    image_filters,
    spectra,
    group_by,
    bootstrap,
    n_body,
    mandelbrot,
    game_of_life,
]
LENT = {
    pca: "linalg.eigh linalg.svd",
    rolling_statistics: "convolve",
    monte_carlo: "polyfit",
    kalman_filter: "linalg.inv",
    spectra: "correlate fft.fft fft.ifft fft.rfft unwrap",
}
QUICK_TO_COMPILE = (kalman_filter, mandelbrot, game_of_life)


def assert_alike(got, want):
    if isinstance(want, tuple | list):
        for ours, theirs in zip(got, want, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(want, str):
        assert got == want
    else:
        np.testing.assert_allclose(np.asarray(got), want, rtol=1e-9, atol=1e-11, strict=True)


def check(script):
    assert_alike(script(nk.asarray, np.random.default_rng(0)), script(lambda x: x, np.random.default_rng(0)))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("script", SCRIPTS)
def test_on_the_host(backend, script):
    check(script)
    assert lending.warned == {f"numpy.{name}" for name in LENT.get(script, "").split()}


@pytest.mark.parametrize(
    "script",
    [each if each in QUICK_TO_COMPILE else pytest.param(each, marks=pytest.mark.exhaustive) for each in SCRIPTS],
)
def test_on_kernels(backend, script):
    check(script)

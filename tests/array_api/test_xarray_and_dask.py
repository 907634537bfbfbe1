"""xarray and `dask.array` give NumPy's results with `Array`s inside, and keep their data in them."""

import numpy as np
import pytest

import numbakern as nk

xarray, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
pytestmark = [pytest.mark.targets("numpy"), pytest.mark.usefixtures("no_downloads")]
X = np.random.default_rng(0).standard_normal((120, 12))
GAPPY = np.where(X > 2, np.nan, X)


def assert_kept(got, want):
    assert isinstance(got, nk.Array)
    np.testing.assert_allclose(nk.asnumpy(got), want, 1e-10, 1e-12, strict=True)


LABELLED = {
    **{
        name: lambda x, name=name: getattr(x, name)("time")
        for name in ("sum", "mean", "std", "var", "min", "max", "median", "prod", "count", "argmax", "cumsum", "diff")
    },
    "without skipna": lambda x: x.std("time", skipna=False, ddof=1) + x.cumprod("site", skipna=False),
    "any": lambda x: (x > 1).any("site") & (x < 3).all(),
    "anomaly": lambda x: xarray.ufuncs.arctan(np.exp(x - x.mean("time"))) / x.T,
    "quantile": lambda x: x.quantile([0.1, 0.9], "time"),
    "select": lambda x: x.sel(time=slice(5, 90)).isel(site=[3, 1]),
    "where": lambda x: xarray.where(x > 0, x.where(x < 1), x.fillna(0).clip(-1, 1).round(1)),
    "dot": lambda x: xarray.dot(x.fillna(0), x.fillna(0).rename(site="other"), dim="time"),
    "weighted": lambda x: x.weighted(abs(x.fillna(1))).mean("time"),
    "corr": lambda x: xarray.corr(x, x**3, "time"),
    "concat": lambda x: xarray.concat([x, x], "run"),
    "stack": lambda x: x.stack(both=["site", "time"]).expand_dims("run"),
    "shift": lambda x: x.shift(time=2) + x.roll(site=1),
    "pad": lambda x: x.pad(site=2, mode="edge"),
    "rolling": lambda x: x.rolling(time=5).mean(),
    "coarsen": lambda x: x.coarsen(time=4).max(),
    "groupby": lambda x: x.groupby(x.time % 3).mean(),
    "reindex": lambda x: x.reindex(time=np.arange(-2, 100)),
    "sortby": lambda x: x.sortby(-x.time).astype("f4"),
    "full_like": lambda x: xarray.full_like(x, 2).copy(),
}


@pytest.mark.parametrize("name", LABELLED)
def test_xarray(backend, name):
    got, want = (
        LABELLED[name](xarray.DataArray(x, {"time": np.arange(120)}, ("time", "site")))
        for x in (nk.asarray(GAPPY), GAPPY)
    )
    assert got.dims == want.dims
    assert_kept(got.data, want.data)


CHUNKED = {
    **{
        name: lambda a, name=name: getattr(np, name)(a, axis=0)
        for name in ("sum", "mean", "std", "var", "min", "max", "prod", "argmax", "cumsum", "nanmean", "nanstd", "diff")
    },
    "gram": lambda a: a.T @ a,
    "dot": lambda a: a.dot(a[0]),
    "tensordot": lambda a: np.tensordot(a, a, (0, 0)),
    "einsum": lambda a: np.einsum("ij,ik->jk", a, a),
    "total": lambda a: a.sum() + a.std() + (a > 0).any(),
    "standardize": lambda a: (a - a.mean(0)) / a.std(0),
    "norm": lambda a: np.linalg.norm(a, axis=1),
    "quantile": lambda a: np.quantile(a, 0.3, axis=0),
    "cov": lambda a: np.cov(a.T),
    "elementwise": lambda a: np.where(a > 0, np.exp(a), np.clip(a, -1, 1)).astype("f4").astype("f8").round(),
    "slices": lambda a: a[::-2, [3, 1]],
    "mask": lambda a: a[a[:, 0] > 0],
    "reshape": lambda a: a.reshape(-1, 2, 6),
    "stack": lambda a: np.stack([a, np.concatenate([a[60:], a[:60]])]),
    "like": lambda a: np.ones_like(a) + np.tril(a),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_dask(backend, name):
    lazy = CHUNKED[name](da.from_array(nk.asarray(X), (50, 8)))
    assert_kept(lazy.compute(scheduler="synchronous"), CHUNKED[name](X))


def test_dask_moves_and_rechunks_blocks(backend):
    lazy = da.from_array(X, (50, 8)).map_blocks(nk.asarray).rechunk((30, 12)).map_blocks(nk.softmax)
    assert_kept(lazy.compute(scheduler="synchronous"), nk.softmax(X))


def test_dask_counts_the_true_size(backend):
    from dask.sizeof import sizeof

    assert 0 < sizeof(nk.asarray(X)) - X.nbytes < 200

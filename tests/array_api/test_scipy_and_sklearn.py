"""SciPy's array API functions and scikit-learn's estimators give NumPy's results, and keep their data in `Array`s.

Both need `SCIPY_ARRAY_API=1` before SciPy is imported, so this file runs itself again in a process that has it.
"""

import importlib
import os

import numpy as np
import pytest

import numbakern as nk
from tests.support.processes import finish, start_python

sklearn = pytest.importorskip("sklearn")
pytestmark = [
    pytest.mark.targets("numpy"),
    pytest.mark.filterwarnings(r"ignore:(numpy\.linalg|numpy\.fft|scipy\.special)\.:numbakern.LendingWarning"),
]
ENABLED = os.environ.get("SCIPY_ARRAY_API") == "1"
X = np.random.default_rng(0).standard_normal((200, 5))
TARGET = X @ np.arange(5.0) + np.sin(np.arange(200))
LABELS = np.digitize(TARGET, [-2, 2])


def public(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def assert_kept(got, want, rtol=1e-7):
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_kept(*pair, rtol)
    else:
        assert isinstance(got, float if type(want) is float else nk.Array)
        np.testing.assert_allclose(nk.asnumpy(got), want, rtol, rtol, strict=True)


ESTIMATORS = {
    "decomposition.PCA": ({"n_components": 3, "svd_solver": "covariance_eigh"}, None),
    "discriminant_analysis.LinearDiscriminantAnalysis": ({}, LABELS),
    "kernel_approximation.Nystroem": ({"n_components": 8, "random_state": 0}, None),
    "linear_model.LogisticRegression": ({"tol": 1e-10}, LABELS),
    "linear_model.PoissonRegressor": ({"tol": 1e-10}, np.abs(TARGET)),
    "linear_model.Ridge": ({"solver": "svd"}, TARGET),
    "linear_model.RidgeCV": ({}, TARGET),
    "linear_model.RidgeClassifierCV": ({}, LABELS),
    "mixture.GaussianMixture": ({"n_components": 2, "init_params": "random", "random_state": 0}, None),
    "naive_bayes.GaussianNB": ({}, LABELS),
    "preprocessing.Binarizer": ({}, None),
    "preprocessing.MinMaxScaler": ({}, None),
    "preprocessing.Normalizer": ({}, None),
    "preprocessing.PolynomialFeatures": ({}, None),
    "preprocessing.StandardScaler": ({}, None),
}
FUNCTIONS = {
    "sklearn.metrics.accuracy_score": lambda f, x, y: f(y, np.flip(y)),
    "sklearn.metrics.f1_score": lambda f, x, y: f(y, np.flip(y), average=None),
    "sklearn.metrics.r2_score": lambda f, x, y: f(x, x + 0.1, multioutput="raw_values"),
    "sklearn.metrics.pairwise.euclidean_distances": lambda f, x, y: f(x, x[:20] + 1),
    "sklearn.metrics.pairwise.rbf_kernel": lambda f, x, y: f(x),
    "sklearn.model_selection.train_test_split": lambda f, x, y: tuple(f(x, y, random_state=0)),
    "scipy.cluster.vq.whiten": lambda f, x, y: f(x),
    "scipy.integrate.cumulative_trapezoid": lambda f, x, y: f(x, axis=0),
    "scipy.integrate.trapezoid": lambda f, x, y: f(x, axis=0),
    "scipy.signal.fftconvolve": lambda f, x, y: f(x, x[:3, :3]),
    "scipy.signal.windows.hann": lambda f, x, y: f(100, xp=x.__array_namespace__()),
    "scipy.fft.fftshift": lambda f, x, y: f(x),
    "scipy.fft.rfft": lambda f, x, y: f(x, axis=0),
    "scipy.spatial.transform.Rotation": lambda f, x, y: f.from_quat(x[:, :4]).as_matrix(),
    "scipy.special.erf": lambda f, x, y: f(x),
    "scipy.special.log_softmax": lambda f, x, y: f(x, axis=1),
    "scipy.special.logsumexp": lambda f, x, y: f(x, axis=1),
    "scipy.special.softmax": lambda f, x, y: f(x, axis=1),
    "scipy.stats.entropy": lambda f, x, y: (f(abs(x)), f(abs(x), x**2)),
    "scipy.stats.gmean": lambda f, x, y: f(abs(x)),
    "scipy.stats.kurtosis": lambda f, x, y: f(x),
    "scipy.stats.pearsonr": lambda f, x, y: tuple(f(x[:, 0], x[:, 1])),
    "scipy.stats.rankdata": lambda f, x, y: f(x, axis=0),
    "scipy.stats.sem": lambda f, x, y: f(x),
    "scipy.stats.ttest_ind": lambda f, x, y: tuple(f(x, x[::-1] + 0.1)),
    "scipy.stats.zscore": lambda f, x, y: f(x),
}

if ENABLED:

    @pytest.mark.parametrize("name", ESTIMATORS)
    def test_estimators(backend, no_downloads, name):
        settings, y = ESTIMATORS[name]

        def results(move):
            model = public(f"sklearn.{name}")(**settings).fit(move(X), None if y is None else move(y))
            methods = [method for method in ("transform", "predict", "predict_proba") if hasattr(model, method)]
            return tuple(getattr(model, method)(move(X)) for method in methods)

        with sklearn.config_context(array_api_dispatch=True):
            assert_kept(results(nk.asarray), results(np.array), 1e-6)

    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_functions(backend, no_downloads, name):
        with sklearn.config_context(array_api_dispatch=True):
            assert_kept(*(FUNCTIONS[name](public(name), move(X), move(LABELS)) for move in (nk.asarray, np.array)))

else:

    def test_in_a_process_with_the_array_api_enabled(backend):
        options = "-q", "-p", "no:cacheprovider", "-m", "gpu" if backend == "cuda" else "not gpu"
        tests = finish(start_python("-m", "pytest", *options, __file__, SCIPY_ARRAY_API=1), check=False)
        assert f"\n{len(ESTIMATORS) + len(FUNCTIONS)} passed" in tests.stdout, tests.stdout

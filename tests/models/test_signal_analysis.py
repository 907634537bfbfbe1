"""The scientific example, which checks itself against SciPy."""

import pytest

signal_analysis = pytest.importorskip("examples.signal_analysis")


def errors(capsys, samples, channels):
    signal_analysis.main(["--samples", str(samples), "--channels", str(channels)])
    filtering, fitting = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines())
    return filtering, fitting


@pytest.mark.targets("numpy")
def test_the_filter_and_the_fit_agree_with_scipy(backend, capsys):
    assert max(errors(capsys, 200_000 if backend == "cuda" else 2000, 32)) < 1e-12


@pytest.mark.exhaustive
@pytest.mark.targets("sm_90", gpu=False)
def test_the_kernels_agree_with_scipy(backend, capsys):
    assert max(errors(capsys, 200, 4)) < 1e-12

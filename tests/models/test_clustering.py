"""The example of k-means and kernel density, which checks itself against scikit-learn."""

import pytest

clustering = pytest.importorskip("examples.clustering")


@pytest.mark.targets("numpy")
def test_the_clusters_and_the_density_agree_with_scikit_learn(backend, capsys, tmp_path):
    clustering.main(["--plot", str(tmp_path / "plot.png")])
    labels, *errors, _ = capsys.readouterr().out.splitlines()
    assert " 0 of 1797 differ" in labels
    assert [float(line.split()[-3]) < 2e-6 for line in errors] == [True, True]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

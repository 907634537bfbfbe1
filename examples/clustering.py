"""k-means and a kernel density of scikit-learn's handwritten digits. scikit-learn checks both.

    python examples/clustering.py [--clusters 10] [--bandwidth 2] [--plot clustering.png]

It needs scikit-learn, which ships the data, and Matplotlib.
"""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.neighbors import KernelDensity

import numbakern as nk

TOLERANCE = 1e-5
GRID = 80


def k_means(points: nk.Array, centres: nk.Array, most_steps: int = 300) -> tuple[nk.Array, nk.Array]:
    """Lloyd's algorithm, until no centre moves. Returns the centres and each point's cluster."""
    ones = nk.ones((len(points), 1), points.dtype)
    for _ in range(most_steps):
        labels = nk.nearest(points, centres)[1][:, 0]
        sums, counts = (nk.segment_sum(x, labels, len(centres)) for x in (points, ones))
        previous, centres = centres, nk.where(counts > 0, sums / counts, centres)  # an empty cluster stays put
        if np.all(centres == previous):  # the one value that the host reads
            break
    return centres, labels


def gaussian(squared_distance: float, bandwidth: float) -> float:
    return math.exp(squared_distance * (-0.5 / bandwidth**2))


def density(queries: nk.Array, points: nk.Array, bandwidth: float) -> nk.Array:
    """The Gaussian kernel density of the points, at each query. Another bandwidth compiles nothing."""
    volume = (math.sqrt(2 * math.pi) * bandwidth) ** points.shape[1]
    return nk.kernel_sum(gaussian, queries, points, args=(bandwidth,)) / (len(points) * volume)


def plot(path: str, plane: Any, labels: Any, centres: Any, grid: Any, heights: Any) -> None:
    figure = Figure(figsize=(11, 5.8), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(4, 1))
    left, right = top.subplots(1, 2, sharex=True, sharey=True)
    left.scatter(*plane.T, c=labels % 10, cmap="tab10", vmin=-0.5, vmax=9.5, s=6)
    left.set(title="k-means of the 64 pixels", xlabel="First principal component", ylabel="Second principal component")
    top.colorbar(right.contourf(*grid, heights.reshape(GRID, GRID), 12, cmap="Blues"), label="Density")
    right.set(title="Gaussian kernel density in this plane", xlabel="First principal component")
    bottom.suptitle("The centres, framed in their clusters' colours")
    for number, axes in enumerate(bottom.subplots(1, len(centres), squeeze=False)[0]):
        axes.imshow(centres[number].reshape(8, 8), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(color=f"C{number}", linewidth=3)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clusters", type=int, default=10)
    parser.add_argument("--bandwidth", type=float, default=2.0)
    parser.add_argument("--plot", default="clustering.png", help="the file to write")
    arguments = parser.parse_args(argv)
    digits = load_digits().data
    if not 0 < arguments.clusters <= len(digits) or not arguments.bandwidth > 0:
        parser.error(f"expected from 1 to {len(digits)} clusters, and a positive bandwidth")

    # Pixels are whole numbers, so a digit can be as near to one digit as to another. A little noise breaks such ties.
    start = digits[: arguments.clusters] + np.random.default_rng(0).normal(0, 0.1, (arguments.clusters, 64))
    found = k_means(nk.asarray(digits, np.float32), nk.asarray(start, np.float32))
    centres, labels = map(nk.asnumpy, found)

    plane = PCA(2).fit_transform(digits)
    grid = np.meshgrid(*np.linspace(plane.min(0) - 3, plane.max(0) + 3, GRID).T)
    queries = np.stack(grid, -1).reshape(-1, 2)
    heights = nk.asnumpy(density(nk.asarray(queries, np.float32), nk.asarray(plane, np.float32), arguments.bandwidth))
    plot(arguments.plot, plane, labels, centres, grid, heights)

    theirs = KMeans(arguments.clusters, init=start, n_init=1, tol=0).fit(digits)
    estimate = KernelDensity(bandwidth=arguments.bandwidth).fit(plane)
    checks = {
        "centres": (centres, theirs.cluster_centers_),
        "density": (heights, np.exp(estimate.score_samples(queries))),
    }
    print(f"labels on {nk.backend()}: {np.sum(labels != theirs.labels_)} of {len(labels)} differ from scikit-learn's")
    for name, (got, want) in checks.items():
        error = np.abs(got - want).max() / np.abs(want).max()
        print(f"{name} on {nk.backend()}: relative error {error:.1e} against scikit-learn")
        if not error < TOLERANCE:
            raise SystemExit("That is more than float32's rounding explains.")
    print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()

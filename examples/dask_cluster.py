"""A blocked matmul, and a scan that carries its state from chunk to chunk, on Dask workers with a GPU each.

    python examples/dask_cluster.py [--gpus 0,1] [--size N] [--block N]

It starts a worker on this machine for each GPU that is listed, and needs the `dask` extra.
"""

import argparse
import os

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster, WorkerPlugin

import numbakern as nk


class OneGpuEach(WorkerPlugin):
    """Shows each worker of a `LocalCluster` one GPU. Register it before any task starts CUDA."""

    def __init__(self, gpus: list[str]) -> None:
        self.gpus = gpus

    def setup(self, worker: dask.distributed.Worker) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[worker.name % len(self.gpus)]


def _sum_of_products(row: list[np.ndarray], column: list[np.ndarray]) -> np.ndarray:
    """The running sum stays on the GPU, in at least float32."""
    dtype = np.result_type(row[0].dtype, np.float32)
    total = nk.zeros((len(row[0]), column[0].shape[1]), dtype)
    for a, b in zip(row, column, strict=True):
        total = nk.addmm(total, a, b, out_dtype=dtype)
    return nk.asnumpy(total.astype(row[0].dtype))


def blocked_matmul(a: da.Array, b: da.Array) -> da.Array:
    """`a @ b`, with one task for each block of the result."""
    return da.blockwise(_sum_of_products, "ij", a, "ik", b, "kj", meta=np.empty((0, 0), a.dtype))


@dask.delayed(nout=2)
def _scan_chunk(decay: np.ndarray, x: np.ndarray, state: nk.Array | None) -> tuple[np.ndarray, nk.Array]:
    """The state stays on the GPU. If the next chunk runs on another worker, it is pickled onto that one's."""
    y, state = nk.linear_recurrence(decay, nk.asarray(x), axis=1, initial_state=state, return_state=True)
    return nk.asnumpy(y), state


def chunked_scan(decay: da.Array, x: da.Array) -> da.Array:
    """`h[:, t] = decay[:, t] * h[:, t - 1] + x[:, t]`. Chunks of time run in turn, and blocks of rows side by side."""
    decays, chunks = decay.rechunk(x.chunks).to_delayed(), x.to_delayed()
    rows = []
    for i, height in enumerate(x.chunks[0]):
        state, row = None, []
        for j, length in enumerate(x.chunks[1]):
            y, state = _scan_chunk(decays[i, j], chunks[i, j], state)
            row.append(da.from_delayed(y, (height, length), x.dtype))
        rows.append(row)
    return da.block(rows)


def errors(size: int, block: int) -> dict[str, float]:
    """The relative error of each against float64, on the current client."""
    rng = da.random.default_rng(0)
    a, b = (rng.standard_normal((size, size), chunks=block).astype(np.float32) for _ in range(2))
    decay = rng.uniform(0.9, 1, (size, size), chunks=block).astype(np.float32)
    product, scanned, a, b, decay = dask.compute(blocked_matmul(a, b), chunked_scan(decay, a), a, b, decay)

    states = a.astype(np.float64)
    for t in range(1, size):
        states[:, t] += decay[:, t] * states[:, t - 1]
    pairs = {"matmul": (product, a.astype(np.float64) @ b), "scan": (scanned, states)}
    return {name: float(np.linalg.norm(got - want) / np.linalg.norm(want)) for name, (got, want) in pairs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpus", default="0", help="their numbers, such as 0,1. One may be listed twice")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--block", type=int, default=1024)
    arguments = parser.parse_args()
    gpus = arguments.gpus.split(",")
    cluster = LocalCluster(n_workers=len(gpus), threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        client.register_plugin(OneGpuEach(gpus))
        for name, error in errors(arguments.size, arguments.block).items():
            print(f"{name} on {len(gpus)} workers: relative error {error:.1e} against float64")


if __name__ == "__main__":
    main()

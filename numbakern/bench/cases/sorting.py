"""Sorts, masks, and sums and counts by id."""

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark


@benchmark(
    axes={"op": ["sort", "argsort"], "shape": ["1x16777216", "4096x4096"]},
    target=Target("sort and argsort, float32", floor=0.7, goal=1.1),
)
def sort(state: State) -> None:
    x, values = state.normal(state.extents(), np.float32), state["op"] == "sort"
    op = nk.sort if values else nk.argsort
    state.bytes = x.nbytes + x.size * (4 if values else 8)
    state.torch_peer("PyTorch", lambda torch, x: x.sort().values if values else x.sort(stable=True).indices, x)

    def last_row(result: nk.Array) -> tuple[nk.Array, np.ndarray]:
        with nk.options(backend="numpy"):
            return result[-1], op(nk.asnumpy(x[-1]))

    state.check(last_row, tolerance=0)
    state.exec(lambda launch: op(x))


@benchmark(axes={"access": ["read", "write"], "size": [1 << 27]}, target=Target("x[mask]", floor=0.7, goal=0.9))
def masked(state: State) -> None:
    """Half of the elements are selected, at random. A read includes the host's wait for the count."""
    x = state.normal((state["size"],), np.float32)
    mask, head = x > 0, nk.asnumpy(x[:4096])

    def write(launch: object) -> nk.Array:
        x[mask] = 0
        return x

    reads = state["access"] == "read"
    want = head[head > 0] if reads else np.minimum(head, 0)
    state.bytes = mask.nbytes + x.nbytes + (x.nbytes // 2 if reads else x.nbytes)
    state.copy_peer()
    state.check(lambda result: (result[: want.size], want), tolerance=0)
    state.exec((lambda launch: x[mask]) if reads else write, sync=reads)


@benchmark(axes={"shape": ["1048576x128"], "count": [1024]}, target=Target("segment_sum", floor=0.8, goal=1.5))
def segment_sum(state: State) -> None:
    x, count = state.normal(state.extents(), np.float32), int(state["count"])
    ids = state.uniform(len(x), np.int64, 0, count)
    state.bytes = x.nbytes + ids.nbytes
    state.torch_peer(
        "index_add_", lambda torch, x, ids: x.new_zeros(count, x.shape[1]).index_add_(0, ids, x), x, ids, tolerance=1e-5
    )
    state.check(lambda y: (y[:, -1], np.bincount(nk.asnumpy(ids), nk.asnumpy(x[:, -1]), count)), tolerance=1e-6)
    state.exec(lambda launch: nk.segment_sum(x, ids, count))


@benchmark(axes={"size": [1 << 26], "count": [1024]}, target=Target("bincount", floor=0.8, goal=1.5))
def bincount(state: State) -> None:
    ids = state.uniform(state["size"], np.int64, 0, state["count"])
    state.bytes = ids.nbytes
    state.torch_peer("PyTorch", lambda torch, ids: torch.bincount(ids), ids, sync=True, tolerance=0)
    state.check(lambda counts: (counts[-1], (ids == state["count"] - 1).sum()), tolerance=0)
    state.exec(lambda launch: np.bincount(ids), sync=True)

"""The example, on two worker processes that share an empty cache of kernels."""

import os
import runpy

import numpy as np
import pytest

import numbakern as nk
from numbakern.compiler import cache
from tests.support.processes import ROOT

distributed = pytest.importorskip("distributed")


@pytest.fixture
def client(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAKERN_BACKEND", backend)
    if backend != "cuda":  # a GPU's time is too dear to spend on compiling
        monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "cache"))
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **place) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def example(client, gpus):
    names = runpy.run_path(str(ROOT / "examples/dask_cluster.py"))
    client.register_plugin(names["OneGpuEach"](gpus))
    return names


@pytest.mark.targets("numpy", exhaustive=["sm_90"], gpu=False)
def test_the_example(backend, client):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    gpus = [first, first if backend == "cuda" else "7"]
    errors = example(client, gpus)["errors"](80, 32)
    assert errors.keys() == {"matmul", "scan"} and max(errors.values()) < 1e-6
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == sorted(gpus)
    assert set(client.run(nk.backend).values()) == {backend}


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.targets("cuda", gpu=False)
def test_the_example_on_one_gpu(backend, client):
    test_the_example(backend, client)


@pytest.mark.targets("sm_90", gpu=False)
def test_workers_share_the_cache_and_pass_arrays(client):
    def resident(values):
        return nk.relu(nk.asarray(values)), nk.asarray(nk.QuantizedArray("int8", (1, 2), *parts))

    parts, values = (np.int8([[3, -4]]), np.float32([[0.5]])), np.float32([-1, 2])
    workers = list(client.scheduler_info()["workers"])
    made = [client.submit(resident, values, workers=worker, pure=False) for worker in workers]
    for future, other in zip(made, workers[::-1], strict=True):
        moved = client.submit(lambda pair: (type(pair[0]), type(pair[1].codes)), future, workers=other)
        assert moved.result() == (nk.Array, nk.Array)
        array, quantized = future.result()
        assert nk.asnumpy(array).tolist() == [0, 2] and nk.asnumpy(quantized.codes).tolist() == [[3, -4]]

    # Both compiled the same kernel at once. They left one whole entry, which this process loads.
    (entry,) = cache.directory().iterdir()
    assert cache._read(entry).name == "nk_activation"

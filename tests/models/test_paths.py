"""The examples' path arguments may start at the home folder: no shell expands the ~ of --model=~/a."""

import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import minilm_feed_forward, quantization_error, semantic_search, text_generation


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("example", [semantic_search, text_generation])
def test_a_models_folder(home, example):
    (home / "model").mkdir()
    assert example.find("~/model") == home / "model"


def test_a_file_of_documents(home, capsys):
    (home / "documents.txt").touch()
    with pytest.raises(SystemExit):
        semantic_search.main(["--documents=~/documents.txt"])
    assert "is empty" in capsys.readouterr().err


@pytest.mark.targets("numpy")
@pytest.mark.parametrize(
    ("example", "options", "printed"),
    [(quantization_error, [], "2 matrices"), (minilm_feed_forward, ["--tokens=8"], "relative error")],
)
def test_a_file_of_weights(backend, home, rng, monkeypatch, capsys, example, options, printed):
    shapes = {"embeddings.word_embeddings.weight": (8, 128)}
    for block in ("intermediate", "output"):
        name = f"{minilm_feed_forward.LAYER}{block}.dense"
        shapes |= {f"{name}.weight": (128, 128), f"{name}.bias": (128,)}
    save_file({name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}, home / "weights")
    monkeypatch.setattr(sys, "argv", ["example", "~/weights", *options])
    example.main()
    assert printed in capsys.readouterr().out

"""The examples with real weights, against transformers: its recorded results, or on a GPU the library itself."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from examples import semantic_search, text_generation
from tests.models import record
from tests.support.checks import assert_close
from tests.support.models import downloaded

RECORDED = dict(np.load(record.RECORDING))
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])


def folder_of(example, variable):
    return Path(os.environ[variable]) if variable in os.environ else downloaded(example)


def embeddings(folder, dtype):
    return nk.asnumpy(semantic_search.embed(*semantic_search.load(folder, dtype), record.TEXTS))


@functools.cache
def embeddings_in_transformers(folder):
    pytest.importorskip("transformers")
    return record.embeddings(folder)


@pytest.mark.targets("numpy", gpu=False)
@PRECISIONS
def test_minilm_gives_the_recorded_embeddings(backend, dtype, tolerance):
    assert np.abs(embeddings(downloaded(semantic_search), dtype) - RECORDED["embeddings"]).max() <= tolerance


@pytest.mark.gpu
@PRECISIONS
def test_minilm_matches_transformers(dtype, tolerance):
    folder = folder_of(semantic_search, "MINILM_FOLDER")
    error = np.abs(embeddings(folder, dtype) - embeddings_in_transformers(folder)).max()
    print(f"MiniLM in {dtype}: worst error {error:.1e}")
    assert error <= tolerance


@pytest.mark.targets("numpy")
def test_search_ranks_the_answers_first(backend, capsys):
    semantic_search.main(["--model", str(folder_of(semantic_search, "MINILM_FOLDER")), "--top", "1"])
    _, bread, _, sea = capsys.readouterr().out.splitlines()
    assert "Knead the dough" in bread and "Tides are caused" in sea


@pytest.mark.targets("numpy")
def test_smollm_gives_the_recorded_greedy_tokens(backend):
    decoder = text_generation.load(folder_of(text_generation, "SMOLLM_FOLDER"), "float32", room=100)
    tokens, logits = [], []
    for token in decoder.generate(RECORDED["prompt"].tolist(), record.NEW_TOKENS):
        tokens.append(token)
        logits.append(nk.asnumpy(decoder.logits)[0, record.KEPT_LOGITS].copy())
    assert tokens == RECORDED["tokens"].tolist()
    assert_close(np.stack(logits), RECORDED["logits"], 1e-5)


@pytest.mark.targets("numpy")
def test_the_command_answers_from_the_recorded_prompt(backend, capsys, monkeypatch):
    prompts, generate = [], text_generation.Decoder.generate
    monkeypatch.setattr(
        text_generation.Decoder, "generate", lambda *given: prompts.append(given[1]) or generate(*given)
    )
    folder = folder_of(text_generation, "SMOLLM_FOLDER")
    text_generation.main(["--model", str(folder), "--dtype", "float32", "--tokens", "6"])
    assert prompts == [RECORDED["prompt"].tolist()]
    assert capsys.readouterr().out == "The capital of France is Paris\n"


@pytest.mark.exhaustive
@pytest.mark.targets("numpy")
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantized_weights_still_answer(backend, capsys, format):
    folder = folder_of(text_generation, "SMOLLM_FOLDER")
    text_generation.main(["--model", str(folder), "--quantize", format, "--tokens", "8"])
    assert "Paris" in capsys.readouterr().out

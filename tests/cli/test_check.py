"""`numbakern check`."""

import getpass
import os
import platform
import re
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import A100, H100, RTX_4090, T4
from numbakern.bench import runner
from numbakern.check import cases, report, running
from numbakern.check.definition import Check
from numbakern.cli.main import main
from numbakern.runtime import backends

USUAL = {
    T4: "gemm_mma gemm_simt ozaki_crt dequant_gemv nearest_mma attention_mma attention_tiled recurrent_fwd",
    A100: "gemm_mma gemm_bf16x6_mma dequant_mma attention_bwd_mma attention_bf16x6_mma chunked_fwd",
    RTX_4090: "gemm_mma ozaki_crt dequant_mma nearest_mma attention_mma attention_bwd_mma chunked_fwd",
    H100: "gemm_wgmma gemm_bf16x6_wgmma gemm_dmma dequant_wgmma nearest_wgmma attention_wgmma attention_stream "
    "attention_bwd_wgmma attention_bf16x6_wgmma chunked_fwd",
}


@pytest.mark.parametrize("card", USUAL, ids=lambda card: card.name)
def test_the_checks_reach_a_cards_usual_kernels(card):
    planned = [running.plan(check, card) for check in cases.CHECKS]
    assert all(planned)
    assert {request.builder.id for requests in planned for request in requests} >= set(USUAL[card].split())


def product(inputs, fault=None):
    x, y = inputs.normal((300, 1000), np.float32), inputs.normal((1000,), np.float32)
    result = x * y
    if not nk.backend().startswith(("emulator", "cuda")):
        return result
    if "poisoned" in os.environ:
        raise nk.DeviceError("CUDA cannot go on")
    if fault == "crash":
        os._exit(7)
    if fault == "poison":
        os.environ["poisoned"], runner.recover = "", lambda: False  # noqa: SIM112
        raise OSError(f"{getpass.getuser()}@{platform.node()} cannot read {Path.home() / 'secret' / 'file.txt'}")
    result = nk.asnumpy(result).copy()
    result[-1, -1] += fault or 0
    return result


def verdicts(text):
    return re.findall(r"^\| [a-z].* \| \**([a-z ]+)\** \|$", text, re.MULTILINE)


def test_each_fault_is_reported_and_the_other_checks_go_on(backend, monkeypatch, capsys):
    faults = {"wrong": 1e-3, "nan": np.nan, "crash": "crash", "poison": "poison", "right": None}
    monkeypatch.setattr(cases, "CHECKS", [Check(name, 3e-6, product, (fault,)) for name, fault in faults.items()])
    assert main(["check", "-j1"]) == 1
    text = capsys.readouterr().out
    assert verdicts(text) == ["wrong", "wrong", "error", "error", "passed"] and "1 of 5 passed" in text
    assert "| right | operator | 2.5e-08 |" in text and f"- back end: {backend}" in text
    assert "crash: its process ended with status 7" in text
    assert "poison: OSError: ...@... cannot read .../file.txt" in text and "at .../ptxas" in text


def test_chosen_checks_pass(backend, capsys):
    assert main(["check", "arrays.operators", "rms_norm", "-j1"]) == 0
    assert verdicts(capsys.readouterr().out) == ["passed"] * 2


@pytest.mark.gpu
def test_all_checks_pass_on_the_gpu(capsys):
    assert main(["check"]) == 0, capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.targets("sm_75", "sm_80", "sm_89", "sm_90", gpu=False)
@pytest.mark.parametrize("check", cases.CHECKS, ids=lambda check: check.name)
def test_each_check_passes_on_the_emulator(backend, check):
    assert running.evaluate(check).verdict == "passed"


def test_an_interrupted_run_still_reports(monkeypatch, capsys):
    def run(chosen, *_):
        yield running.Outcome(chosen[0], "passed", (0.0, 0.0))
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "run", run)
    with nk.options(backend="emulator:sm_90"):
        assert main(["check", "quantization"]) == 130
    assert verdicts(capsys.readouterr().out) == ["passed", "not run"]


@pytest.mark.parametrize(
    ("words", "message"), [([], "No GPU can be used, so nothing was checked. Why."), (["atention"], "expected part of")]
)
def test_checking_nothing_is_a_failure(words, message, monkeypatch, capsys):
    monkeypatch.setattr(backends, "why_no_gpu", lambda: "Why.")
    with nk.options(backend="numpy"):
        assert main(["check", *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize("path", ["/home/Ada Lovelace/venv/ptxas", "/mnt/ada/ptxas", r"C:\Users\ada\ptxas"])
def test_the_report_names_no_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    assert "- assembler: at .../ptxas\n" in report.as_markdown({"assembler": f"at {path}"}, [], 0)

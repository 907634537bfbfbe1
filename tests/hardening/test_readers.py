"""Fuzzing the readers of files. A damaged one gives a `ValueError` that names it, or something that can be used."""

import functools
import itertools
import json
import math
import operator
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.bench import comparison, report, results, tables
from numbakern.dispatch import tables as tuned
from tests.support.processes import ROOT
from tests.support.strategies import seeded

RESULTS, TABLE = ROOT / "tests/bench/data/results-v1.json", ROOT / "tests/tuning/data/table-v1.json"
STEPS = pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.exhaustive)])
REMOVED = object()
ODD_VALUES = [
    REMOVED,
    None,
    True,
    0,
    -1,
    1,
    3,
    0.5,
    5e-324,
    1e299,
    1e308,
    2**31,
    2**47,
    2**64,
    10**400,
    math.nan,
    -math.inf,
]
ODD_VALUES += [
    "",
    "row",
    "int4",
    "q8_0",
    "F32",
    "ok",
    "\ud800",
    "a\0|\n$^$",
    [],
    [[]],
    [0],
    [0, 0],
    [2**63, 0],
    {},
    {"": {}},
]


def places(tree, path=()):
    """The path of every value in a JSON document."""
    members = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return [place for key, member in members for place in [(*path, key), *places(member, (*path, key))]]


def edited(document, place, value):
    document = json.loads(json.dumps(document))
    parent = functools.reduce(operator.getitem, place[:-1], document)
    if value is REMOVED:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return document


def edits(document, step):
    """Each odd value in each place, or every `step`-th of those."""
    return (edited(document, *edit) for edit in list(itertools.product(places(document), ODD_VALUES))[::step])


@st.composite
def damaged(draw, contents):
    """With a few stretches replaced."""
    data = bytearray(contents)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        noise = draw(st.binary(max_size=8) | st.text('0123456789-.e,:"[]{}', max_size=4).map(str.encode))
        data[start : start + draw(st.sampled_from([len(noise), len(noise), 0, 1, 64, len(data)]))] = noise
    return bytes(data)


def survives(path, contents, read, use):
    """Whether it was read. What is read must be usable, and any other outcome is a fault."""
    path.write_bytes(contents)
    try:
        found = read(path)
    except ValueError as error:
        message = str(error)
        assert type(error) is ValueError and str(path) in message and len(message) < 1000, contents
        message.encode()  # so that it can be printed
        return False
    try:
        use(found)
    except Exception as error:
        raise AssertionError(contents) from error
    return True


def use_results(run):
    (tables.as_markdown(run.cases) + tables.as_csv(run.cases) + report.render(run, "a.svg", "b.svg")).encode()
    for old, new in ((run, results.load(RESULTS)), (results.load(RESULTS), run)):
        comparison.compare(old, new, 0.05)


def use_table(table):
    for entry in tuned.read(TABLE).entries:
        str(table.nearest(entry.problem, entry.heuristic)).encode()


def use_arrays(arrays):
    with nk.options(backend="numpy"):
        assert all(nk.dequantize(q).shape == q.shape for q in arrays.values())


DOCUMENTS = pytest.mark.parametrize(
    ("sample", "read", "use"),
    [(RESULTS, results.load, use_results), (TABLE, tuned.read, use_table)],
    ids=["results", "table"],
)


@DOCUMENTS
@STEPS
def test_any_value_of_a_document_may_be_wrong(tmp_path, sample, read, use, step):
    documents = edits(json.loads(sample.read_text()), step)
    assert {survives(tmp_path / "file", json.dumps(each).encode(), read, use) for each in documents} == {False, True}


@DOCUMENTS
@seeded(100)
@given(data=st.data())
def test_any_bytes_of_a_document_may_be_wrong(tmp_path, sample, read, use, data):
    survives(tmp_path / "file", data.draw(damaged(sample.read_bytes())), read, use)


@pytest.mark.parametrize(
    ("module", "manual"), [(results, "benchmarking.md"), (tuned, "tuning.md")], ids=["results", "table"]
)
def test_documents_have_the_stated_limit(tmp_path, module, manual):
    limit = f"{module.FORMAT.most_bytes >> 20} MiB"
    assert f"at most {limit}" in (ROOT / "docs" / manual).read_text()
    with (tmp_path / "file").open("wb") as file:
        file.truncate(2**40)  # sparse, and too large to be read whole
    with pytest.raises(ValueError, match=f"is over {limit}"):
        module.FORMAT.read(tmp_path / "file")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A file's header, and the data after that."""
    path, x = tmp_path_factory.mktemp("fuzz") / "file", np.arange(64.0).reshape(2, 32)
    with nk.options(backend="numpy"):
        arrays = {"a": nk.quantize(x, "int4", group_size=(2, 8)), "empty": nk.quantize(x[:0], "nvfp4")}
    nk.save_quantized(path, arrays)
    contents = path.read_bytes()
    (length,) = struct.unpack_from("<Q", contents)
    header = json.loads(contents[8 : 8 + length])
    header = json.loads(json.dumps(header, sort_keys=True))  # safetensors writes the metadata in any order
    return header, contents[8 + length :]


def packed(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@STEPS
def test_any_value_of_a_quantized_file_may_be_wrong(tmp_path, quantized, step):
    header, data = quantized
    place = "__metadata__", "numbakern.arrays"
    described = (edited(header, place, json.dumps(each)) for each in edits(json.loads(header[place[0]][place[1]]), 1))
    headers = [*edits(header, step), *described]
    assert {survives(tmp_path / "file", packed(each, data), nk.load_quantized, use_arrays) for each in headers} == {
        False,
        True,
    }


@seeded(100)
@given(data=st.data())
def test_any_bytes_of_a_quantized_file_may_be_wrong(tmp_path, quantized, data):
    survives(tmp_path / "file", data.draw(damaged(packed(*quantized))), nk.load_quantized, use_arrays)


def test_a_quantized_file_has_the_stated_limit(tmp_path):
    assert "at most 100 MB" in (ROOT / "docs/quantization.md").read_text()
    with (tmp_path / "file").open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001))
        file.truncate(200_000_000)
    with pytest.raises(ValueError, match="too large"):
        nk.load_quantized(tmp_path / "file")

"""Comparing two snapshots. Only what both hold is compared, so either may be filtered or only planned."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Record = dict[str, Any]

SAME, SAME_BITS = "same", "same bits"


class Finding(NamedTuple):
    place: str
    verdict: str
    detail: str = ""


def errors(records: dict[str, Record]) -> Iterator[Finding]:
    for key, record in records.items():
        for part in (record, *record.get("launches", ())):
            if "error" in part:
                yield Finding(f"{key} {part.get('kernel', '')}".strip(), "failed", part["error"])


def compare(before: Record, after: Record) -> Iterator[Finding]:
    """A finding for each launch, and one for each difference of a whole call."""
    old, new = before["records"], after["records"]
    yield from errors(new)
    for key in dict.fromkeys([*old, *new]):
        if key in old and key in new:
            yield from _calls(key, old[key], new[key])
        elif (after if key in old else before)["whole"] and not key.endswith(" cuda"):
            yield Finding(key, "only before" if key in old else "only after")


def _calls(key: str, old: Record, new: Record) -> Iterator[Finding]:
    if "bits" in old and "bits" in new:
        yield Finding(key, SAME_BITS if old["bits"] == new["bits"] else "bits differ", _first("bits", old, new))
    if "launches" not in old or "launches" not in new:
        return
    for field, verdict in (("choices", "choice differs"), ("scratch", "scratch differs")):
        if old[field] != new[field]:
            yield Finding(key, verdict, _first(field, old, new))
    was, now = ([launch["kernel"] for launch in record["launches"]] for record in (old, new))
    if was != now:
        yield Finding(key, "launches differ", f"{' '.join(was)} -> {' '.join(now)}")
    unpaired = list(old["launches"])
    for index, launch in enumerate(new["launches"]):
        partner = next((each for each in unpaired if each["kernel"] == launch["kernel"]), None)
        if partner is not None:
            unpaired.remove(partner)
            place = f"{key} #{index} {launch['kernel']}"
            same = Finding(place, SAME if "cubin" in partner and "cubin" in launch else f"{SAME} plan")
            yield from [Finding(place, *difference) for difference in _launches(partner, launch)] or [same]


def _launches(old: Record, new: Record) -> Iterator[tuple[str, str]]:
    if old["geometry"] != new["geometry"]:
        yield "geometry differs", f"{old['geometry']} -> {new['geometry']}"
    field = "packed" if "packed" in old and "packed" in new else "arguments"
    if old[field] != new[field]:
        yield "arguments differ", _first("arguments", old, new) or _first(field, old, new)
    if "cubin" in old and "cubin" in new and old["cubin"]["hash"] != new["cubin"]["hash"]:
        was, now = old["cubin"], new["cubin"]
        figures = (f"{name} {was[name]} -> {now[name]}" for name in ("registers", "spills", "stack", "instructions"))
        worse = now["spills"] > was["spills"] or now["stack"] > was["stack"]
        yield "cubin differs", ", ".join(figures) + ", NEW SPILL" * worse


def _first(field: str, old: Record, new: Record) -> str:
    """The first difference between two lists."""
    was, now = old[field], new[field]
    lengths = [f"{len(was)} -> {len(now)} values"] * (len(was) != len(now))
    changes = [f"[{index}] {a} -> {b}" for index, (a, b) in enumerate(zip(was, now, strict=False)) if a != b]
    return ", ".join(lengths + changes[:1])

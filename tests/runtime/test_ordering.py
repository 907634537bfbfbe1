"""The order of work across streams, on a model of streams and events that needs no GPU."""

import collections
import itertools
from types import SimpleNamespace

import pytest

from numbakern.runtime.cuda import ordering
from numbakern.runtime.device import Sharer


@pytest.fixture
def run(monkeypatch):
    """`run(name, stream, reads, writes)` queues work, and returns the names of all that is sure to precede it."""
    past = collections.defaultdict(set)

    class Event:
        def __init__(self, context, stream):
            self.stream, self.past = stream, set(past[stream])

        def precede(self, stream):
            past[stream] |= self.past

        def reached(self):
            return False

    def queue(name, stream, reads=(), writes=()):
        foreign = ordering.before(None, stream, reads, writes)
        earlier = set(past[stream])
        past[stream].add(name)
        ordering.after(None, stream, reads, writes, foreign)
        return earlier

    monkeypatch.setattr(ordering, "Event", Event)
    return queue


def storage(sharer=None):
    return SimpleNamespace(usage=None, sharer=sharer, nbytes=1)


def test_any_two_accesses_that_conflict_keep_their_order(run):
    accesses = list(itertools.product((0, 7, 8), (False, True)))
    for trial, history in enumerate(itertools.product(accesses, repeat=4)):
        x = [storage()]
        for step, (stream, writes) in enumerate(history):
            earlier = run((trial, step), stream, *(((), x) if writes else (x, ())))
            assert all((trial, i) in earlier for i, (_, wrote) in enumerate(history[:step]) if writes or wrote), history


def test_readers_of_shared_weights_do_not_wait_for_each_other(run):
    weights = [storage()]
    run("load", 0, writes=weights)
    run("first", 7, reads=weights)
    run("unrelated", 0)
    assert run("second", 8, reads=weights) == {"load"}


@pytest.mark.parametrize("access", ["reads", "writes"])
@pytest.mark.parametrize("stream", [0, 8])
def test_foreign_memory_follows_its_producer_and_precedes_its_consumer(run, access, stream):
    tensor = [storage(Sharer(lambda: [7]))]
    run("theirs", 7)
    assert "theirs" in run("ours", stream, **{access: tensor})
    assert "ours" in run("theirs again", 7)


def test_a_release_can_wait_for_every_use(run):
    x = storage()
    for stream in range(3, 40):
        run(stream, stream, reads=[x])
    assert set().union(*(event.past for event in x.usage.events())) == set(range(3, 40))

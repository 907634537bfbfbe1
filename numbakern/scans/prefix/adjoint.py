"""The steps of `G = conj(a_before) G_before + dy`, from items that hold `a` and `dy` of one and the same step.

What is scanned is `P = conj(a) G`, which a step hands to the next. As `P = conj(a) P_before + conj(a) dy`, it is a
linear recurrence that needs no neighbour's gain, and `G = P_before + dy`.
"""

from dataclasses import dataclass
from typing import Any

from numbakern.compiler.language import Registers, Static, device, part, unrolled
from numbakern.scans.prefix.items import Field, Items


@dataclass(frozen=True)
class Adjoint(Static):
    items: Items
    gain: Field
    term: Field

    @device
    def extend(self, total: Registers, begun: bool, loaded: Registers) -> None:
        """Add a step at the end of a running total of P's recurrence."""
        for column in unrolled(self.items.columns):
            (gain, G), own = self._read(self._item(loaded, column)), self._item(total, column)
            if begun:
                G += self.term.get(own)
            self.term.set(own, gain * G)
            self.gain.set(own, gain * self.gain.get(own) if begun else gain)

    @device
    def advance(self, running: Registers, begun: bool, loaded: Registers) -> None:
        """Replace the step's dy with its G, and the `running` P with the step's own."""
        for column in unrolled(self.items.columns):
            gain, G = self._read(self._item(loaded, column))
            if begun:
                G += self.term.get(self._item(running, column))
            self.term.set(self._item(loaded, column), G)
            self.term.set(self._item(running, column), gain * G)

    @device
    def _read(self, item: Registers) -> tuple[Any, Any]:
        gain = self.gain.get(item)
        if self._complex:
            gain = gain.conjugate()
        return gain, self.term.get(item)

    @device
    def _item(self, items: Registers, column: int) -> Registers:
        return part(items, column * self.items.item_words)

    @property
    def _complex(self) -> bool:
        return self.gain.dtype.kind == "c"

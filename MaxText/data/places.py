"""Lets each source of the data keep its place when the mixture, the length or the run changes.

A saved state continues one order of the data, and is of no use under other weights. So it also holds `places`:

    order     A digest of all that decides the order. While that stays, the state itself continues exactly.
    tokens    The tokens that have been trained on, by the name of their source.
    sources   For each source that has been read: its `name`, the `digest` of its content, the `kind` of reader, and
              its `position`, which only that reader understands.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from MaxText.data.batch import State


@dataclasses.dataclass(frozen=True)
class Handover:
    """What the sources of a new order take over from the old one."""

    kept: list[State | None]  # For each source of the new order, its place, or None if it starts at its beginning.
    idle: list[State]  # The places of the sources that it does not read.
    tokens: dict[str, float]

    @classmethod
    def of(cls, states: Sequence[State], digests: Mapping[str, str]) -> "Handover":
        """Takes each host's saved state, and the digest of each source of the new order, by name."""
        idle = _joined([state["places"]["sources"] for state in states])
        kept = []
        for name, digest in digests.items():
            same_content = [place for place in idle if place["digest"] == digest]
            # The same content under a name that has gone is the same source, as when a corpus joins a mixture.
            found = [place for place in same_content if place["name"] == name]
            found += [place for place in same_content if place["name"] not in digests]
            kept.append(found[0] if found else None)
            if found:
                idle.remove(found[0])
        return cls(kept, idle, states[0]["places"]["tokens"])

    @property
    def kind(self) -> str | None:
        """The kind of reader that made the kept places."""
        return next((place["kind"] for place in self.kept if place), None)

    def positions(self, kind: str) -> list[State | None]:
        """Returns the position of each source of the new order, where a reader of this kind can use it."""
        return [place["position"] if place and place["kind"] == kind else None for place in self.kept]


def have_places(states: Sequence[State]) -> bool:
    """Returns whether saved states can be handed over. Those of format 1, of pairs in memory and of lingua cannot."""
    return any("places" in state for state in states)


def restarted(states: Sequence[State]) -> list[State]:
    """Returns states from which every source starts at its beginning, while the counts of tokens go on."""
    for state in states:
        if "places" in state:
            return [{"places": {"order": "", "tokens": state["places"]["tokens"], "sources": []}}]
    return []


def _joined(by_host: Sequence[Sequence[State]]) -> list[State]:
    """Hosts list the same sources, but each knows the positions of its own streams alone."""
    joined = []
    for places in zip(*by_host, strict=True):
        position = {key: value for place in places for key, value in place["position"].items()}
        joined.append(places[0] | {"position": position})
    return joined

"""Lay a plan's temporaries out in the arena, for all sizes at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.graph.planner.sizes import hint_of, largest


@dataclass
class Life:
    """A temporary, with the first and the last step that uses it."""

    nbytes: int
    first: int
    last: int
    #: Up to where tiles may read or write past its end.
    reaches: tuple[int, ...] = ()
    #: Whether tiles may do that. A temporary that becomes a result has no room.
    has_room: bool = True


def arranged(lives: dict[int, Life]) -> tuple[tuple[int, ...], int]:
    """Return each temporary's offset, and the end of all. They come by their first use.

    At the hints, each gets the lowest place that is free while it lives. That settles which lies
    above which, and at other sizes they keep that order.
    """
    sizes = {
        slot: largest(n + -n % ALIGNMENT for n in (life.nbytes, *life.reaches))
        for slot, life in lives.items()
    }
    starts, below = dict[int, int](), {slot: list[int]() for slot in lives}
    alive: list[int] = []
    for slot, life in lives.items():
        alive = sorted([n for n in alive if lives[n].last >= life.first], key=starts.__getitem__)
        at = 0
        for other in alive:
            if at + hint_of(sizes[slot]) <= starts[other]:
                below[other].append(slot)
            else:
                at = starts[other] + hint_of(sizes[other])
                below[slot].append(other)
        alive.append(slot)
        starts[slot] = at
    offsets, ends = dict[int, Any](), dict[int, Any]()
    for slot in sorted(lives, key=starts.__getitem__):
        offsets[slot] = largest(map(ends.__getitem__, below[slot]))
        ends[slot] = offsets[slot] + sizes[slot]
    return tuple(map(offsets.__getitem__, lives)), largest(ends.values())

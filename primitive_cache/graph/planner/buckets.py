"""Lend a request a larger bucket that has its primitives, until its own has earned some."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from primitive_cache.ir.tensors import Dims

_MOST_DEBTS = 1024


class Bucket(NamedTuple):
    #: The sizes that are not rounded, such as the batch.
    steady: Dims
    sides: Dims
    #: The elements of its largest map.
    size: int


class Buckets:
    """Those of one template. Threads need no lock for it, since at worst they create one early."""

    def __init__(self) -> None:
        #: The microseconds that creating one takes. That falls as they come to share primitives.
        self._price = 0.0
        #: Each with its schedule, which goes when the cache drops it, and a call's microseconds.
        self._made: dict[Bucket, tuple[weakref.ref[Any], float]] = {}
        #: What the requests of each bucket have lost in larger ones.
        self._debts: dict[Bucket, float] = {}

    def add(self, bucket: Bucket, schedule: Any, work: float, price: float) -> None:
        if not self._has(bucket):
            self._price = (price + (self._price or price)) / 2
            self._made = dict(self._alive()) | {bucket: (weakref.ref(schedule), work)}
            self._debts.pop(bucket, None)

    def _has(self, bucket: Bucket) -> bool:
        return (made := self._made.get(bucket)) is not None and made[0]() is not None

    def _alive(self) -> Iterator[tuple[Bucket, tuple[weakref.ref[Any], float]]]:
        return (item for item in self._made.items() if item[1][0]() is not None)

    def lent(self, own: Bucket) -> Dims:
        """Return the sides that a request should run on instead of its own, or ()."""
        if self._has(own):
            return ()
        larger = [
            (work * (1 - own.size / other.size), other.sides)
            for other, (_, work) in self._alive()
            if other.steady == own.steady and all(map(operator.ge, other.sides, own.sides))
        ]
        if not larger:
            return ()
        if len(self._debts) >= _MOST_DEBTS:
            self._debts = {}
        loss, sides = min(larger)
        debt = self._debts[own] = self._debts.get(own, 0.0) + loss
        return sides if debt < self._price else ()

"""Recognize a key when it comes back, without keeping it alive."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from primitive_cache.policies.base import Entry

#: Types of which no part hashes by its address, so that nothing need be searched.
BY_VALUE = {int, str, float, bool, bytes, type(None)}
_BY_ADDRESS: object = object.__hash__
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def fingerprint(entry: Entry) -> int:
    """Return a number that is equal for equal keys, and almost never for others."""
    if entry._fingerprint is None:
        key = entry.key
        entry._fingerprint = (
            hash(key) if type(key) in BY_VALUE else hash((key, *_identities((key,))))
        )
    return entry._fingerprint


def _identities(parts: tuple[Any, ...]) -> list[int]:
    """Number the parts that hash by address, since a new object may get a dead one's address."""
    found = []
    for part in parts:
        if type(part) in BY_VALUE:
            continue
        if isinstance(part, tuple):
            found += _identities(part)
        elif type(part).__hash__ is _BY_ADDRESS:
            try:
                found.append(_serials.setdefault(part, next(_counter)))
            except TypeError:  # It takes no weak reference, so it is never recognized.
                found.append(next(_counter))
    return found

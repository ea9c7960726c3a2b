"""Drop those of Dynamo's guards that cannot change an answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from primitive_cache.torch.stand_in import StandIn

# Gradients are off, and each hook that takes keywords is also listed among the other hooks.
_IDLE_HOOKS = re.compile(r"(_backward_(pre_)?hooks|hooks_with_kwargs)$")


def are_needed(entries: Sequence[Any]) -> list[bool]:
    """Answer for each entry that `guard_filter_fn` gets."""
    own = {e.name for e in entries if isinstance(e.value, StandIn) and e.name.endswith(".forward")}
    return [not (_is_idle(entry) or _is_within_stand_in(entry, own)) for entry in entries]


def _is_idle(entry: Any) -> bool:
    return (
        bool(_IDLE_HOOKS.search(entry.name)) and isinstance(entry.value, dict) and not entry.value
    )


def _is_within_stand_in(entry: Any, own: set[str]) -> bool:
    """A stand-in's identity settles its class and module. `Assumptions` has the module's code."""
    name = entry.name
    if name in own:
        return bool(entry.guard_type != "CLOSURE_MATCH")
    if found := re.fullmatch(r"(.*\.forward)\.module", name):
        return found[1] in own
    if found := re.match(r"(?:dict\()?type\(([^()]*\.forward)\)", name):
        return found[1] in own
    found = re.fullmatch(r"type\(([^()]*)\)(\.forward)?", name)
    return bool(found and f"{found[1]}.forward" in own)

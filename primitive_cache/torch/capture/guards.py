"""Dynamo's guards of one graph, without those that cannot change an answer.

Dynamo builds them from its own list, on the values of the call at hand. So a list that an earlier
process has stored gives the same guards. Sizes and the strides of arguments are `shape_guards`'.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType
from typing import Any

from primitive_cache.torch.capture import settings
from primitive_cache.torch.capture.private_api import Dynamo
from primitive_cache.torch.lowering.nodes import size_of
from primitive_cache.torch.stand_in import StandIn

#: How the names of a call's arguments begin.
GIVEN = "L['args']", "L['kwargs']"
# Gradients are off, and each hook that takes keywords is also listed among the other hooks.
_IDLE_HOOKS = re.compile(r"(_backward_(pre_)?hooks|hooks_with_kwargs)$")
_CHECKED_APART = "SHAPE_ENV", "GLOBAL_STATE"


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


def without_apart(entries: Sequence[Any]) -> list[Any]:
    return [entry for entry in entries if entry.guard_type not in _CHECKED_APART]


def listed(state: Any, entries: Sequence[Any], loose: Collection[str]) -> Any:
    """Return Dynamo's `state` with the guards of these entries, and no value or symbol."""

    def fixed(sizes: Sequence[Any], is_kept: bool = True) -> list[int | None]:
        return [n if type(n) is int and is_kept else None for n in map(size_of, sizes)]

    forms = {
        source: {
            "size": fixed(form["size"]),
            "stride": fixed(
                form["stride"], not (source.name.startswith(GIVEN) or source.name in loose)
            ),
        }
        for source, form in state.input_source_to_sizes_strides.items()
    }
    state = dataclasses.replace(
        state,
        local_scope={},
        global_scope={},
        input_source_to_sizes_strides=forms,
        skip_guards_check=True,
    )
    return only(state, (entry.orig_guard for entry in entries))


def only(state: Any, guards: Iterable[Any]) -> Any:
    """Return the state with new copies of these guards. Building a guard leaves notes on it."""
    return dataclasses.replace(state, _guards=list(map(_bare, guards)))


def _bare(guard: Any) -> Any:
    is_tensors = guard.create_fn_name() == "TENSOR_MATCH"  # Its arguments would hold the tensor.
    return type(guard)(
        guard.originating_source, guard.inner_create_fn() if is_tensors else guard.create_fn
    )


@functools.cache
def _builder(base: type) -> Any:
    class Builder(base):  # type: ignore[misc]
        def __init__(self, watch: Callable[[object], None], *args: Any, **kwargs: Any) -> None:
            self.watch = watch
            super().__init__(*args, **kwargs)

        def id_ref(self, value: object, name: str) -> int:
            """Dynamo's own would keep all guards for as long as any class that they name."""
            self.watch(value)
            return id(value)

    return Builder


def _settings(guard: Any, reads_threads: bool) -> Any:
    values = json.loads(guard.__getstate__())
    return values if reads_threads else values | {"num_threads": None}


class Guards:
    def __init__(
        self,
        dynamo: Dynamo,
        state: Any,
        code: Sequence[CodeType],
        scope: dict[str, Any],
        select: Callable[[Sequence[Any]], list[bool]] | None = None,
    ) -> None:
        """`state` comes from `listed`, and `code` is what was traced."""
        self._as_inference = dynamo.as_inference
        self._reads_threads = any("get_num_threads" in each.co_names for each in code)
        self._wanted = _settings(state.global_state_guard, self._reads_threads)
        self._settings = state.global_state_guard
        #: The objects that are guarded by their addresses, and those of them that have gone.
        self._watched, self._gone = dict[int, object](), list[object]()
        live = dataclasses.replace(state, local_scope=scope["L"], global_scope=scope["G"])
        with settings.configured(dynamo), self._as_inference():
            self._tree = _builder(dynamo.guard_builder)(
                self._watch, code[0], dynamo.guard_source(live), guard_filter_fn=select
            ).guard_manager

    def _watch(self, value: object) -> None:
        try:
            self._watched[id(value)] = weakref.ref(value, self._gone.append)
        except TypeError:
            self._watched[id(value)] = value

    def _has_settings(self) -> bool:
        if not self._settings.check():
            if _settings(now := type(self._settings)(), self._reads_threads) != self._wanted:
                return False
            self._settings = now
        return True

    def hold(self, given: dict[str, Any]) -> bool:
        if self._gone or not self._has_settings():
            return False
        with self._as_inference():
            return bool(self._tree.check(given))

    def failure(self, given: dict[str, Any]) -> str:
        """Return the guard that fails, without Dynamo's comment, or ""."""
        if self._gone:
            return "an object that it used has gone"
        if not self._has_settings():
            return f"PyTorch's settings have changed: {self._settings.reason().strip()}"
        with self._as_inference():
            parts = self._tree.check_verbose(given).verbose_code_parts
        return re.split(r"\s+#|\n", parts[0])[0].strip() if parts else ""

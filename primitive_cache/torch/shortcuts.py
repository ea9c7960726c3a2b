"""Check a graph's guards in bulk, and run it without Dynamo's frame evaluation.

Dynamo walks a tree of thousands of guards at each call, after the weights have pushed it out of the
CPU's caches. But most guards must hold as long as the model consists of the very same objects, and
a few flat lists tell that much sooner. Whenever they do not, Dynamo decides.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

from primitive_cache.torch.facts import Facts

_FIRST_WAIT = 8  # The calls until another is tried. Each shortcut that fails doubles them.
_SWEEP = 32  # After so many calls, those go that only hold what the model let go of.


class _Shortcut:
    def __init__(self, guards: Any, function: types.FunctionType, module: Any) -> None:
        facts, roots = Facts(), {"L['module']": module, "G": function.__globals__}
        for manager in guards.root.get_child_managers():
            if (source := manager.get_source()) in roots:
                facts.cover(manager, roots[source])
        covered = facts.sources[True] - facts.sources[False]
        self.guards, self.function = guards, function
        self.has_same_objects, self._has_same_forms = facts.checks()
        self.rest = guards.root.clone_manager(lambda manager: manager.get_source() not in covered)

    def holds(self) -> bool:
        is_known = self.guards.cache_entry is not None
        return is_known and self.has_same_objects() and self._has_same_forms()


class Shortcuts:
    """Those for the graphs of one function, which takes `module`, `args` and `kwargs`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._each: list[_Shortcut] = []
        self._wait = self._left = _FIRST_WAIT
        self._calls = 0

    def find(self, module: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """Return a function that takes these, or None to leave the call to Dynamo."""
        given = {"module": module, "args": args, "kwargs": kwargs}
        self._calls += 1
        if not self._calls % _SWEEP:
            self._each = [shortcut for shortcut in self._each if shortcut.has_same_objects()]
        for shortcut in self._each:
            if shortcut.rest.check(given):
                if shortcut.holds():
                    return shortcut.function
                self._each, self._wait = [], 2 * self._wait  # They hold what the model let go of.
                self._left = self._wait
                return None
        self._left -= 1
        if self._left < 0:
            self._left = self._wait
            self.add(module, args, kwargs)
        return None

    def add(self, module: Any, args: Any, kwargs: Any) -> None:
        """Make one for the graph that takes these, if there is such a graph."""
        given = {"module": module, "args": args, "kwargs": kwargs}
        entries = _debug_get_cache_entry_list(self._function.__code__)
        for guards, code in [(entry.guard_manager, entry.code) for entry in entries]:
            if guards.cache_entry is not None and guards.check(given):
                function = types.FunctionType(code, self._function.__globals__)
                shortcut = _Shortcut(guards, function, module)
                if guards.check(given) and shortcut.holds():  # Nothing changed meanwhile.
                    self._each = [*(s for s in self._each if s.guards is not guards), shortcut]
                return

"""Drop those of Dynamo's guards that cannot change an answer, and add those that it lacks."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from primitive_cache.torch.replacement import LayerForward

# Gradients are off. And a hook in one of the others is also in `_forward_hooks` or its like.
_IDLE_HOOKS = re.compile(r"\._(backward_(pre_)?hooks|forward_(pre_)?hooks_with_kwargs)$")
_CHILD = re.compile(r"L\['module'\](\._modules\['[^']*'\])*")
_OF_CLASS = re.compile(r"type\((L\['module'\][^()]*)\)(.*)")
_OF_FORWARD = re.compile(r"(?:type\()?(L\['module'\][^()]*\.forward)(?:\.module|\)\.__call__)?")


def thin_guards() -> None:
    """Call this from a backend. `guard_filter_fn` would do, but it builds all guards twice."""
    output = InstructionTranslator.current_tx().output
    guards, classes = output.guards, set()

    @functools.cache
    def value(name: str) -> Any:
        return eval(name, {"L": output.local_scope})

    def is_needed(name: str, kind: str) -> bool:
        if _IDLE_HOOKS.search(name):
            return False
        if (found := _OF_FORWARD.fullmatch(name)) and type(value(found[1])) is LayerForward:
            return name == found[1] and kind == "CLOSURE_MATCH"  # Its identity says the rest.
        if found := _OF_CLASS.fullmatch(name):  # Another guard holds each object to its class.
            is_new = (fact := (type(value(found[1])), found[2], kind)) not in classes
            classes.add(fact)
            return is_new
        return True

    # Dynamo takes a module's class for proof of its methods, but programs patch those.
    for guard in list(guards):
        if guard.create_fn_name() == "NOT_PRESENT_IN_GENERIC_DICT" and _CHILD.fullmatch(guard.name):
            kind = type(value(guard.name))
            for name in (guard.create_fn.keywords["attr"], "__call__"):  # type: ignore[attr-defined]
                if inspect.isfunction(inspect.getattr_static(kind, name, None)):
                    source = AttrSource(TypeSource(guard.originating_source), name)
                    guards.add(source.make_guard(GuardBuilder.CLOSURE_MATCH))
    kept = [guard for guard in guards if is_needed(guard.name, guard.create_fn_name())]
    guards.clear()
    guards.update(kept)  # type: ignore[arg-type]

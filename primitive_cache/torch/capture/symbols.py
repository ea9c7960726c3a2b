"""Choose the symbols for a call's sizes, so that its graph serves more calls and comes sooner."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection
from typing import Any

#: A name such as `cache.layers[3].keys`.
_OF_LAYER = re.compile(r"(.*)\[\d+\](\.\w+)")


class Symbols:
    """Those of one capture. Dynamo states the guards for whatever is chosen here."""

    def __init__(self, size_source: Callable[..., Any], batches: Collection[str]) -> None:
        """The tensors that `batches` names are traced with two rows if they have one."""
        self._size_source, self._batches = size_source, batches
        self._caches: dict[tuple[Any, ...], list[Any]] = {}
        #: Whether a batch of one was traced as a larger one.
        self.has_widened = False

    def sizes(
        self,
        produce: Callable[..., list[Any]],
        env: Any,
        shape: Any,
        source: Any,
        context: Any,
        hint_overrides: dict[int, int],
    ) -> list[Any]:
        """Dynamo takes each size of 1 for a constant, and gives each other one its own symbol."""
        if source.name in self._batches and shape[:1] == (1,):
            hint_overrides[0], self.has_widened = 2, True
        layer = _OF_LAYER.fullmatch(source.name)
        is_held = hasattr(getattr(source, "base", None), "base")
        # A cache is (batch, heads, length, width), and lies within another object.
        if len(shape) != 4 or not (layer or (is_held and min(shape[1], shape[3]) > 1)):
            return produce(env, shape, source, context, hint_overrides)
        # With the first layer's symbols, PyTorch can reuse its work on that layer.
        key = layer.groups() if layer else source.name, shape, 0 in hint_overrides
        if key not in self._caches:
            length = env.create_symbol(
                shape[2],
                self._size_source(source, 2),
                context.dynamic_sizes[2],
                do_not_specialize_zero_one=shape[2] > 0,
                symbolic_context=context,
            )
            if not length.is_Symbol:
                return produce(env, shape, source, context, hint_overrides)
            # Code that treats a length of 1 apart still gets its guard.
            env.constrain_symbol_range(length, 1, sys.maxsize - 1)
            self._caches[key] = produce(env, shape, source, context, hint_overrides)
        return list(self._caches[key])

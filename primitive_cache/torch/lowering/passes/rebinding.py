"""Keep an augmented assignment that makes a new object from replacing the old one."""

from __future__ import annotations

import operator

from torch import fx

from primitive_cache.torch.lowering import effects, nodes


def keep_old_objects(module: fx.GraphModule) -> None:
    """A graph's code spells `a @= b` as such, so later uses of the old `a` would get the new."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        if found := list(filter(effects.only_rebinds, part.graph.nodes)):
            for node in found:
                node.target = getattr(operator, f"__{nodes.spelling(node)[1:]}__")
            part.recompile()

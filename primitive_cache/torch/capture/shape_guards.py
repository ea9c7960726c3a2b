"""The conditions on sizes and strides under which a graph holds.

Dynamo states them as Python, in which each condition spells all its terms out again. Here each
term is computed once.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any

from primitive_cache.torch.capture import signals
from primitive_cache.torch.capture.guards import GIVEN
from primitive_cache.torch.lowering.nodes import size_of

_OF_LAYOUT = re.compile(r"\.(?:stride|storage_offset)\(\)")
_PINNED = re.compile(r".*\.size\(\)\[\d+\] == (?!1$)\d+")
_BASE = "._base."
_TERMS = ast.Attribute, ast.Subscript, ast.Call, ast.BinOp


def conditions(
    stated: Iterable[str], forms: dict[Any, Any], batches: Sequence[str], loose: Collection[str]
) -> list[str]:
    """Return those on sizes, and then those on strides.

    `forms` has the sizes and strides of each source. The tensors that `batches` names may all
    have a batch of one, and the `loose` ones any strides.
    """
    lines = _without_bases(list(dict.fromkeys(stated)))
    for source, form in forms.items():
        for kind in ("size", "stride") if _is_argument(source.name) else ():
            numbers = enumerate(map(size_of, form[kind]))
            lines += [f"{source.name}.{kind}()[{at}] == {n}" for at, n in numbers if type(n) is int]
    found = [f"({a}.size()[0] == 1) == ({b}.size()[0] == 1)" for a, b in pairwise(batches)]
    for line in lines:
        if (first := re.match(r"2 <= (.*?)\.size\(\)\[0\]", line)) and first[1] in batches:
            line = f"1{line[1:]}"
        owners = _OF_LAYOUT.split(line)[:-1]
        if not (owners and all(owner.endswith(tuple(loose)) for owner in owners)):
            first = re.match(r"(L\[\S*?)\.stride\(\)\[0\] == ", line)
            found.append(f"{first[1]}.size()[0] == 1 or {line}" if first else line)
    return sorted(found, key=is_of_layout)


def _is_argument(name: str) -> bool:
    return name.startswith(GIVEN) and _BASE not in f"{name}."


def _without_bases(lines: list[str]) -> list[str]:
    """Dynamo also states the form of the tensor that a view was made of. No graph reads that.

    Those conditions stay if others are stated in terms of them.
    """
    own = [line for line in lines if _BASE in line]
    are_apart = all(
        re.match(rf"\S*{_BASE}\S* == ", line) or line.count(_BASE) == line.count("L[")
        for line in own
    )
    return [line for line in lines if _BASE not in line] if are_apart else lines


def is_of_layout(condition: str) -> bool:
    return bool(_OF_LAYOUT.search(condition))


def pins_a_size(condition: str) -> bool:
    return bool(_PINNED.fullmatch(condition))


class _Sharing(ast.NodeTransformer):
    """Gives each term a variable. One that a condition would have skipped can only make it fail."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        if not isinstance(node, _TERMS):
            return node
        if (text := ast.unparse(node)) not in self._names:
            self._names[text] = f"t{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return ast.Name(self._names[text])


def program(lines: Sequence[str]) -> str:
    """Return a function's text. It gives the first condition that fails, or ""."""
    sharing = _Sharing()
    for line in lines:
        test = ast.unparse(sharing.visit(ast.parse(line, mode="eval").body))
        sharing.lines.append(f"if not ({test}): return {line!r}")
    return "\n ".join(["def failure(L, G):", *sharing.lines, "return ''"])


class ShapeGuards:
    def __init__(self, text: str) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        names: dict[str, Any] = {**SYMPY_INTERP, "__name__": __name__}
        exec(text, names)
        self._failure: Callable[..., str] = names.pop("failure")

    def failure(self, scope: dict[str, Any]) -> str | None:
        """Return the condition that fails, or "", or None if the arguments have no such sizes."""
        try:
            return self._failure(scope["L"], scope["G"])
        except Exception as error:
            if signals.is_from_handler(error):
                raise
            return None

"""A graph as text, which is part of a cache's key, and so of recordings.

Every release must open what earlier ones wrote. An option that is added needs a default. For any
other change, raise `VERSION`, and convert the older nodes in `_load`.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Collection, Sequence
from typing import Any

from primitive_cache.errors import InputError
from primitive_cache.graph.ir import Graph, Node

VERSION = 2


def text_of(nodes: Sequence[Node]) -> str:
    """A node names each input by how far back it lies, so that equal layers compress well."""
    numbers = {node: number for number, node in enumerate(nodes)}
    rows = [
        (node.op, [n and numbers[node] - numbers[n] for n in node.inputs], _stated(node.options))
        for node in nodes
    ]
    return sys.intern(json.dumps({"version": VERSION, "nodes": rows}, separators=(",", ":")))


def _stated(options: Any) -> tuple[Any, ...]:
    """Leave out the options at the end that are unset, so that a new one changes no text."""
    count = len(options)
    while count and options._fields[count - 1] in options._field_defaults:
        if options[count - 1] is not None and options[count - 1] is not False:
            break
        count -= 1
    return tuple(options[:count])


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _from_version_1(op: str, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """It marked a direct filter with a word, and an input that was a map."""
    if op == "weight":
        return *options[:2], *map(bool, options[2:])
    return () if op == "input" else options


def _load(text: str) -> Graph:
    nodes: list[Node] = []
    try:
        stored = json.loads(text)
        version, rows = (
            (1, stored) if type(stored) is list else (stored["version"], stored["nodes"])
        )
        if version not in (1, VERSION):
            raise InputError(f"a graph has version {version}: upgrade primitive-cache")
        for op, distances, options in as_tuples(rows):
            if not all(back is None or 0 < back <= len(nodes) for back in distances):
                raise InputError("a node reads one that does not come before it")
            options = _from_version_1(op, options) if version == 1 else options
            hash(options)
            nodes.append(Node(op, [back and nodes[-back] for back in distances], options))
        (graph := Graph(nodes)).verify()
    except InputError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"node {len(nodes)} of a graph is damaged ({error!r})") from None
    return graph


#: Return the verified graph of a text of any version. Its nodes must stay as they are.
graph_of = functools.lru_cache(256)(_load)


def with_direct(graph: Graph, filters: Collection[Node]) -> str:
    """Return a text in which Winograd's method must leave these of a graph's weights alone."""
    copies = _load(text_of(graph.nodes)).nodes
    for node, copy in zip(graph.nodes, copies, strict=True):
        if node in filters:
            copy.options = copy.options._replace(is_direct=True)
    return text_of(copies)

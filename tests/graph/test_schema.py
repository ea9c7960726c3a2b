"""A graph's verifier, printer and text."""

import json

import pytest

from primitive_cache.errors import InputError
from primitive_cache.graph import ops, planner, serialize
from primitive_cache.graph.ir import Graph, Node, in_order
from primitive_cache.graph.serialize import graph_of, text_of
from support.graphs import output, weight


def small():
    product = Node("linear", [Node("input"), weight(3, 4), None, None], (("relu",),))
    return in_order([product.inputs[0], output(product, 2)])


def test_each_operation_has_a_planner():
    assert planner.walk.PLANNERS.keys() == ops.OPERATIONS.keys()


def test_the_printer_names_operands_and_options():
    assert str(Graph(small())).splitlines() == [
        "%0 = input()",
        "%1 = weight(shape=(3, 4), dtype=float32)",
        "%2 = linear(%0, %1, _, _, activation=('relu', 0.0, 0.0))",
        "%3 = output(%2, order=(0, 1))",
    ]


def test_a_text_gives_the_same_graph_and_names_its_version():
    text = text_of(small())
    assert str(graph_of(text)) == str(Graph(small())) and text_of(graph_of(text).nodes) == text
    with pytest.raises(InputError, match="version 99: upgrade"):
        graph_of(json.dumps(json.loads(text) | {"version": 99}))
    assert json.loads(text)["version"] == serialize.VERSION


def test_the_first_version_becomes_todays():
    old = [
        ["input", [], ["map"]],
        ["weight", [], [[3, 4], "float32"]],
        ["linear", [2, 1, None, None], [["relu", 0.0, 0.0]]],
        ["output", [1], [[0, 1]]],
    ]
    assert text_of(graph_of(json.dumps(old)).nodes) == text_of(small())


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: Node("matmul", [x]), "has 1 operands"),
        (lambda x: Node("cat", [], (0,)), "has 0 operands"),
        (lambda x: Node("matmul", [x, None]), "lacks its other"),
        (lambda x: Node("linear", [x, x, None, None]), "needs a weight"),
        (lambda x: Node("unary", [x], ("tan",)), "unknown function"),
        (lambda x: Node("embedding", [x, weight(3)]), "takes no float32 as its indices"),
        (lambda x: Node("result", [x], (0,)), "how many results"),
        (lambda x: Node("unary", [Node("call", [x], ((),))], ("relu",)), "how many results"),
        (lambda x: Node("update", [x, x], (0, 0)), "an input of its own"),
    ],
)
def test_the_verifier_names_what_is_wrong(build, problem):
    with pytest.raises(InputError, match=problem):
        Graph(in_order([x := Node("input"), output(build(x), 1)])).verify()

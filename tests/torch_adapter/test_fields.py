"""Reading an object's fields tells what the call would."""

import operator
import sys
import weakref
from collections import OrderedDict

import pytest
from torch import nn

from primitive_cache.torch import fields


def closure(held=1):
    def function(x=2, *, y=3):
        return held

    return function


def assign(value):
    return lambda owner, name: setattr(owner, name, value)


def grow(owner):
    owner[len(owner)] = None


#: A function, what makes its arguments, and what changes its result.
CASES = {
    "code": (getattr, lambda: (closure(), "__code__"), assign(closure().__code__.replace())),
    "defaults": (getattr, lambda: (closure(), "__defaults__"), assign((5,))),
    "no more defaults": (getattr, lambda: (closure(), "__defaults__"), assign(None)),
    "keywords": (getattr, lambda: (closure(), "__kwdefaults__"), assign({"y": 3})),
    "name": (getattr, lambda: (closure(), "__name__"), assign("other")),
    "cell": (getattr, lambda: (closure().__closure__[0], "cell_contents"), assign(7)),
    "emptied cell": (getattr, lambda: (closure().__closure__[0], "cell_contents"), delattr),
    "attributes": (getattr, lambda: (nn.Tanh(), "__dict__"), assign({})),
    "class": (type, lambda: (nn.Tanh(),), lambda module: setattr(module, "__class__", nn.ReLU)),
    "list": (len, lambda: ([1],), list.clear),
    "dict": (len, lambda: ({},), grow),
    "ordered dict": (len, lambda: (OrderedDict(),), grow),
    "item": (dict.__getitem__, lambda: ({"a": 1}, "a"), lambda d, key: d.update({key: 2})),
    "lost item": (dict.__getitem__, lambda: ({"a": 1}, "a"), operator.delitem),
    "key": (dict.__contains__, lambda: (OrderedDict(), "a"), OrderedDict.setdefault),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_noticed_without_the_call(case, monkeypatch):
    function, make, change = CASES[case]
    calls, arguments = fields.Calls(), make()
    calls.add(function, function(*arguments), *arguments)
    assert calls.are_same()
    if sys.version_info < (3, 12) or getattr(function, "__objclass__", None) is not dict:
        with monkeypatch.context() as patch:
            patch.setattr(calls._by_versions, "are_same", lambda: False)
            assert calls.are_same() and not calls._others
    change(*arguments)
    assert not calls.are_same()


@pytest.mark.parametrize("case", ["cell", "item"])
def test_a_change_that_was_once_undone_during_a_check_is_noticed(case):
    function, make, change = CASES[case]
    calls, (owner, name) = fields.Calls(), make()
    calls.add(function, old := function(owner, name), owner, name)
    read, write = calls._read, setattr if case == "cell" else operator.setitem
    change(owner, name)
    calls._read = lambda: (read(), write(owner, name, old))[0]  # As another thread might.
    calls.are_same()
    calls._read = read
    change(owner, name)
    assert not calls.are_same()


def test_what_is_read_stays_alive():
    calls, cell = fields.Calls(), closure(nn.Tanh()).__closure__[0]
    calls.add(getattr, cell.cell_contents, cell, "cell_contents")
    calls.add(type, nn.ReLU, owner := nn.ReLU())
    both = weakref.ref(cell.cell_contents), weakref.ref(owner)
    del cell.cell_contents, owner
    assert all(reference() is not None for reference in both)


def test_a_field_that_held_nothing_may_be_filled():
    calls = fields.Calls()
    calls.add(getattr, None, function := lambda x: x, "__defaults__")
    assert calls.are_same()
    function.__defaults__ = (1,)
    assert not calls.are_same()


def test_a_length_of_the_users_own_is_asked_for():
    class Counted(list):
        count = 0

        def __len__(self):
            return self.count

    calls = fields.Calls()
    calls.add(len, 0, counted := Counted())
    assert calls.are_same()
    counted.count = 1
    assert not calls.are_same()

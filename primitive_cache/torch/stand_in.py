"""An object in place of a module's `forward`, as an attribute of the instance."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from primitive_cache.torch import stored
from primitive_cache.torch.report import Report

#: `copy` and `pickle` look this up on the instance, so a copy can get a stand-in of its own.
_REDUCE = "__reduce_ex__"


def _of_forward(name: str) -> Any:
    return property(lambda self: getattr(self.__wrapped__, name))


class StandIn:
    """It refers to its module weakly, so that dropping a model needs no garbage collection.

    Like a bound method, it still works if it is all that the program keeps. For that it holds the
    module's attributes, and leaves them when the module goes.
    """

    #: The name under which `stored` knows the class.
    form: ClassVar[str]

    # `functools.wraps` copies `__dict__` into a wrapper, so that must stay empty.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_attributes",
        "_class",
        "_reference",
        "_successor",
        "name",
        "report",
    )
    __name__ = "forward"

    def __init__(self, module: nn.Module, report: Report, name: str) -> None:
        """`name` is that of the module within the optimized model."""
        self.report, self.name = report, name
        self._reference = weakref.ref(module, partial(_leave, weakref.ref(self)))
        self.remember(module)
        vars(module).setdefault("forward", self)
        vars(module).setdefault(_REDUCE, self.reduce_module)

    def remember(self, module: nn.Module) -> None:
        """Call this at each call, since a program may assign `__class__` or `__dict__`."""
        self._class, self._attributes = type(module), vars(module)

    @property
    def module(self) -> Any:
        if (module := self._reference()) is None:
            self._successor = module = object.__new__(self._class)
            module.__dict__ = self._attributes
            self._reference = weakref.ref(module)
        return module

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect` see the module's own arguments and source."""
        return MethodType(type(module := self.module).forward, module)

    # `torch.export` and `torch.jit.script` take only a method, so this passes for the class's own.
    __class__, __func__, __self__ = map(_of_forward, ("__class__", "__func__", "__self__"))
    __code__, __globals__, __closure__ = map(
        _of_forward, ("__code__", "__globals__", "__closure__")
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.restore, (self.form, self.module, self.report, self.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Releases up to 644a6ae pickled the attributes."""
        type(self).__init__(self, state["module"], state.get("report") or Report(), "")

    def reduce_module(self, protocol: int) -> Any:
        module = self.module
        reduced = getattr(type(module), _REDUCE)(module, protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, arguments, state, *items = reduced
        state = {name: value for name, value in state.items() if name != _REDUCE}
        if state.get("forward") is self:
            del state["forward"]
            arguments = "module", make, arguments, self.form, self.report, self.name
            make = stored.restore
        return make, arguments, state, *items


def _leave(reference: weakref.ref[StandIn], module: object) -> None:
    if (stand_in := reference()) is not None:
        for name, value in list(stand_in._attributes.items()):
            if stand_in is (value.__self__ if type(value) is MethodType else value):
                del stand_in._attributes[name]


@stored.restores("module")
def _restore(make: Callable[..., Any], arguments: Any, form: str, report: Report, name: str) -> Any:
    stored.restore(form, module := make(*arguments), report, name)
    return module


def remove(module: nn.Module) -> None:
    """Give a module its own `forward` back."""
    attributes = vars(module)
    if isinstance(attributes.get("forward"), StandIn):
        del attributes["forward"]
    if isinstance(getattr(attributes.get(_REDUCE), "__self__", None), StandIn):
        del attributes[_REDUCE]

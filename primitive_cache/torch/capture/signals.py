"""Hold signals back while Dynamo works, and run their handlers where that is safe.

An exception at a random point would leave Dynamo half imported, be swallowed by one of its many
`except` clauses, or pass for a model that cannot be captured.
"""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Abort(BaseException):
    """Ends a capture. It is no `Exception`, so Dynamo lets it pass."""


class Held:
    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}
        self.is_holding = False
        #: What a handler has raised.
        self.error: BaseException | None = None
        self._pending: dict[int, FrameType | None] = {}

    def hold(self, number: int, frame: FrameType | None) -> None:
        if not self.is_holding:
            self.handlers[number](number, frame)
            return
        # A second Ctrl-C does not wait. SymPy can take minutes, and leaves nothing half done.
        is_urgent = number == signal.SIGINT and number in self._pending
        self._pending[number] = frame
        if is_urgent or (frame and frame.f_globals.get("__name__", "").startswith("sympy.")):
            self.deliver()

    def deliver(self) -> None:
        """Run the handlers of the signals so far. If one raises, abort."""
        while self._pending:
            frame = self._pending.pop(number := next(iter(self._pending)))
            try:
                self.handlers[number](number, frame)
            except BaseException as error:
                self.error = self.error or error
        if self.error:
            raise Abort


@contextmanager
def held() -> Iterator[Held]:
    """At the end, raise what a handler has raised. Only the main thread runs handlers."""
    signals = Held()
    try:
        if threading.current_thread() is threading.main_thread():
            for number in map(int, signal.valid_signals()):
                if callable(handler := signal.getsignal(number)):
                    signals.handlers[number] = handler
                    signal.signal(number, signals.hold)
        signals.is_holding = True
        yield signals
    finally:
        signals.is_holding = False
        for number, handler in signals.handlers.items():
            if signal.getsignal(number) == signals.hold:  # A handler may have set another.
                signal.signal(number, handler)
        try:
            signals.deliver()
        except Abort:
            error, signals.error = signals.error, None
            raise error from None  # type: ignore[misc]


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this. Only such a function is given its caller's frame."""
    # The first frame has caught it. Reading its locals would tie them and the error into a cycle.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if frame.f_back and any(value is frame.f_back for value in values):
            return True
    return False

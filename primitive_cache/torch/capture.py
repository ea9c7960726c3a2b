"""Capture a module's `forward` with Dynamo, whole or not at all.

So a failure comes before any of the model's code has had an effect, and the original can run.
"""

from __future__ import annotations

import gc
import threading
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from primitive_cache import forking
from primitive_cache.torch import guards, rehearsal, replacement, settings, training
from primitive_cache.torch.report import Report

#: Dynamo's guards and settings differ from release to release. Older ones get the layers alone.
IS_AVAILABLE = torch.__version__ >= "2.13"
_MOST_CAPTURES, _LONG_CAPTURE = 8, 0.5
# A `forward` that changes what it reads would be captured at every call. So after a few captures
# whose graphs never ran again, this many calls go without.
_MOST_UNUSED, _PAUSE = 4, 256

_MISS = object()
_capturing = forking.new_lock(forking.Rank.CAPTURE)


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return type(module).forward(module, *args, **kwargs)
    return _MISS


def _with_roomy_stack(function: Callable[..., Any], *args: Any) -> Any:
    """CPython maps its frames in chunks of 16 KiB, and unmaps each as soon as it is empty.

    That would take a tenth of Dynamo's time. This frame is so large that it brings 1 MiB to spare.
    """
    return function(*args)


_with_roomy_stack.__code__ = _with_roomy_stack.__code__.replace(co_stacksize=1 << 17)


class CapturedForward:
    """Stands in for a module's `forward`, as an attribute of the instance."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, report: Report) -> None:
        self.module = module
        self.report = report
        self._forget()

    def _forget(self) -> None:
        self._function: Callable[..., Any] | None = None
        self._captured: Callable[..., Any] | None = None
        self._captures = self._unused = self._waited = 0
        #: Why nothing more is captured.
        self._failure = ""

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "report": self.report}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.report = state["module"], state.get("report") or Report()
        self._forget()

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature` see the module's own arguments."""
        return type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """`torch.export` asks for this."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling():
            return type(module).forward(module, *args, **kwargs)
        if torch.is_grad_enabled():
            training.expire(p for p in module.parameters() if p.requires_grad)
            if not module.training and any(p.requires_grad for p in module.parameters()):
                self.report.fell_back(*guards.GRADIENTS)
        elif module.training:
            self.report.fell_back("it is in training mode")
        elif not guards.is_eager():
            self.report.fell_back(*guards.interference())
        elif _drops_padding(module) and _has_padding(*args, **kwargs):
            self.report.fell_back("TransformerEncoder leaves out padded positions itself")
        elif IS_AVAILABLE:
            if self._captured and (result := self._captured(module, args, kwargs)) is not _MISS:
                self._unused = 0
                return result
            return self._miss(args, kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _miss(self, args: Any, kwargs: Any) -> Any:
        import torch._dynamo

        module, failure = self.module, ""
        if not (reason := self._obstacle()):
            try:
                with _capturing:
                    if not self._failure:
                        result = _with_roomy_stack(self._capture, args, kwargs)
                        if result is not _MISS:
                            return result
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise error.inner_exception from None
            except Exception as error:
                if not _is_from_capture(error):
                    raise
                failure = f"Dynamo cannot capture {type(module).__name__} ({_gist(error)})"
            reason = failure or self._failure or "torch.compile is turned off"
        hooks = failure and guards.count_hooks(module)
        result = type(module).forward(module, *args, **kwargs)  # A bad call raises here.
        self.report.fell_back(reason)
        # transformers adds hooks at the first call that needs them. Only that cannot be captured.
        if failure and (hooks or not guards.count_hooks(module)):
            self._failure = failure
            if not self._captures:
                for child in module.children():
                    if sum(map(bool, map(replacement.base_class, child.modules()))) > 1:
                        install(child, self.report)
        return result

    def _obstacle(self) -> str:
        if self._failure:
            return self._failure
        if self._captures >= _MOST_CAPTURES:
            return f"it has been captured {_MOST_CAPTURES} times"
        if self._unused >= _MOST_UNUSED and self._waited < _PAUSE:
            self._waited += 1
            return "each call needs another capture"
        inner = (module for module in self.module.modules() if module is not self.module)
        return "a module in it has hooks" if any(map(guards.has_foreign_hooks, inner)) else ""

    def _capture(self, args: Any, kwargs: Any) -> Any:
        if self._function is None:
            # Dynamo keeps its graphs with the code and the globals. These go with this object.
            self._function = types.FunctionType(_call.__code__.replace(), globals().copy())
        elif self._captured and (result := self._captured(self.module, args, kwargs)) is not _MISS:
            return result  # Another thread has captured it meanwhile.
        if torch._dynamo.config.disable or not _is_dynamo_on():
            return _MISS
        start, is_rehearsed = perf_counter(), False
        compiled = torch.compile(self._function, backend=_lower, fullgraph=True, dynamic=True)
        single = () if self._captures else rehearsal.first_of_batch((args, kwargs))
        with (
            settings.for_capture(_MOST_CAPTURES + 2),
            mock.patch.object(_current, "job", job := _Job(self.report), create=True),
        ):
            result = compiled(self.module, args, kwargs)
            if single and job.nodes >= rehearsal.FEWEST_NODES:
                again = partial(compiled, self.module, *single)
                with self.report.repeating():
                    is_rehearsed = rehearsal.rehearse(self._function.__code__, again)
        self._captured = self._captured or torch._dynamo.run(self._function)
        self._captures, self._unused, self._waited = self._captures + 1, self._unused + 1, 0
        if gc.isenabled() and perf_counter() - start > _LONG_CAPTURE:
            gc.collect()  # Or else a later request would stall over what Dynamo left behind.
        self.report.captured(perf_counter() - start, 1 + is_rehearsed)
        return result


@dataclass
class _Job:
    """What a capture and its backend tell each other."""

    report: Report
    nodes: int = 0


_current = threading.local()


def _lower(module: Any, examples: list[Any]) -> Callable[..., Any]:
    """Dynamo keeps each backend for good, so this one holds no model."""
    from primitive_cache.torch.backend import lowered
    from primitive_cache.torch.thinning import thin_guards

    thin_guards()
    _current.job.nodes = len(module.graph.nodes)
    return rehearsal.cut_short(lowered(module, examples, _current.job.report))


def _is_dynamo_on() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance == "default")


def _is_from_capture(error: Exception) -> bool:
    """Dynamo raises errors of its own classes, and now and then a plain one while it traces."""
    errors = torch._dynamo.exc
    return isinstance(error, errors.TorchDynamoException | errors.FailOnRecompileLimitHit) or any(
        frame.f_globals.get("__name__") == "torch._dynamo.convert_frame"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:100]


def _drops_padding(module: nn.Module) -> bool:
    """Such an encoder gives 0 at padded positions, but not while Dynamo traces it."""
    return isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)


def _has_padding(*args: Any, src_key_padding_mask: Any = None, **kwargs: Any) -> bool:
    return src_key_padding_mask is not None or any(mask is not None for mask in args[2:3])


def install(module: nn.Module, report: Report) -> None:
    """Capture `module` when it is called. If it is only a container, capture its children."""
    is_layer = replacement.base_class(module) or isinstance(module, nn.MultiheadAttention)
    if is_layer or not any(map(replacement.base_class, module.modules())):
        return
    if _drops_padding(module) and type(module).forward is not nn.TransformerEncoder.forward:
        return
    is_container = type(module).forward is nn.Module.forward or "forward" in vars(module)
    if is_container or any(_drops_padding(m) for m in module.modules() if m is not module):
        if not isinstance(vars(module).get("forward"), CapturedForward):
            for child in module.children():
                install(child, report)
    else:
        module.forward = CapturedForward(module, report)

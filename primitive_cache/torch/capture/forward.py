"""Decide for each call of a module whether a graph answers it, a new capture, or eager."""

from __future__ import annotations

import gc
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from primitive_cache.backends.onednn import pages
from primitive_cache.torch import eligibility, stored
from primitive_cache.torch.capture import (
    arguments,
    batch_of_one,
    job,
    kept,
    self_check,
    settings,
    signals,
)
from primitive_cache.torch.capture.assumptions import StaleError
from primitive_cache.torch.capture.captured import Captured
from primitive_cache.torch.capture.graphs import MISS, Graphs
from primitive_cache.torch.capture.job import FailureError
from primitive_cache.torch.capture.recovery import RerunError
from primitive_cache.torch.report import Report
from primitive_cache.torch.stand_in import StandIn
from primitive_cache.torch.weights import tracker

_MOST_CAPTURES, _LONG_CAPTURE = 16, 0.5
# A `forward` that changes what it reads would be captured at every call. So after a few captures
# whose graphs never ran again, this many calls go without.
_MOST_UNUSED, _PAUSE = 4, 256
# So they do after this many graphs for one size each, if captures have taken so many seconds.
_MOST_PINNED, _NOTICEABLE = 2, 2.0
SEALED = "it got a new kind of call after seal()"


@stored.restores("capture")
class CapturedForward(StandIn):
    __slots__ = (
        "_captures",
        "_failure",
        "_graphs",
        "_kinds",
        "_late_hooks",
        "_seconds",
        "_unused",
        "_waited",
    )
    form = "capture"

    def __init__(self, module: nn.Module, report: Report, name: str) -> None:
        super().__init__(module, report, name)
        self._graphs = Graphs(report, name)
        self._captures = self._late_hooks = self._unused = self._waited = 0
        self._seconds = 0.0
        #: Why nothing more is captured.
        self._failure = ""
        #: The kinds of call that captures were tried for, each with the reason if that has failed.
        self._kinds: dict[tuple[Any, ...], str] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling():
            return type(module).forward(module, *args, **kwargs)
        self.remember(module)
        if torch.is_grad_enabled():
            tracker.expect_training(module.parameters())
            if not module.training and any(p.requires_grad for p in module.parameters()):
                self.report.fell_back(*eligibility.GRADIENTS)
        elif module.training:
            self.report.fell_back("it is in training mode")
        elif interference := eligibility.interference():
            self.report.fell_back(*interference)
        elif _drops_padding(module) and _has_padding(*args, **kwargs):
            self.report.fell_back("TransformerEncoder leaves out padded positions itself")
        else:
            return self._answer(module, args, kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _answer(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tried, stale, is_lasting = self._graphs, "", False
        call = module, *arguments.by_keyword(type(module).forward, args, kwargs)
        try:
            try:
                if (result := tried.run(*call)) is MISS:
                    result = tried.run_copies(
                        *call, lambda: type(module).forward(module, *args, **kwargs)
                    )
                if result is not MISS:
                    self._unused = 0
                    return result
            except StaleError as error:
                stale = str(error)
            if reason := self._obstacle(*call):
                raise FailureError(reason, is_lasting=False)
            # Guards swallow a signal handler's exception too, so signals wait for the graph.
            with ExitStack() as holding:
                with self_check.lock:
                    held = holding.enter_context(signals.held())
                    self._capture(call, held, stale if self._graphs is tried else "")
                if (result := self._graphs.run(*call, start=holding.close)) is not MISS:
                    return result
            reason = "its graph does not fit the call that it was made for"
        except (RerunError, StaleError) as error:
            reason = str(error)
        except FailureError as failure:
            reason, is_lasting = str(failure), failure.is_lasting
        hooks = is_lasting and eligibility.count_hooks(module)
        if is_lasting:
            _collect_garbage(0)
        result = type(module).forward(module, *args, **kwargs)  # A bad call raises here.
        self.report.fell_back(reason)
        # transformers adds hooks at the first call that needs them. Only that cannot be captured.
        if (
            is_lasting
            and eligibility.count_hooks(module) > hooks
            and self._late_hooks < _MOST_UNUSED
        ):
            self._late_hooks += 1
        elif is_lasting:
            self._give_up(*call, reason)
        return result

    def _give_up(self, module: nn.Module, args: Any, kwargs: Any, reason: str) -> None:
        """If other kinds of call have graphs, so may later ones."""
        if self._captures:
            self._kinds[arguments.kind_of(args, kwargs)] = reason
            self._captures += 1
        else:
            self._failure = reason
            for name, child in _named_children(module, self.name):
                count = sum(map(eligibility.has_products, child.modules()))
                if count > 1 or eligibility.is_only_planned(child):
                    install(child, self.report, name)

    def _obstacle(self, module: nn.Module, args: Any, kwargs: Any) -> str:
        if reason := self._failure or self._kinds.get(arguments.kind_of(args, kwargs)):
            return reason
        if self.report.is_sealed:
            return SEALED
        if self._captures >= _MOST_CAPTURES:
            return f"it has been captured {_MOST_CAPTURES} times"
        if self._waited < _PAUSE and (reason := self._waste(module, args, kwargs)):
            self._waited += 1
            return reason
        if job.is_capturing():
            return "it was called in the middle of a capture"
        inner = (inner for inner in module.modules() if inner is not module)
        return "a module in it has hooks" if any(map(eligibility.has_foreign_hooks, inner)) else ""

    def _waste(self, *call: Any) -> str:
        """Return why another graph would probably serve this call alone."""
        if self._seconds > _NOTICEABLE and self._graphs.count_pinned(*call) >= _MOST_PINNED:
            return "each size needs another capture, since `forward` uses it as a plain number"
        is_spent = self._unused >= _MOST_UNUSED and arguments.kind_of(*call[1:]) in self._kinds
        return "each call needs another capture" if is_spent else ""

    def _capture(self, call: Any, held: signals.Held, stale: str) -> None:
        """Afterwards a graph fits the call. If there is a reason why they are `stale`, all go."""
        if self._failure:  # Another thread has failed meanwhile.
            raise FailureError(self._failure, is_lasting=False)
        self._require_working_pytorch(is_in_doubt=False)
        if stale:
            self._graphs = Graphs(self.report, self.name)
        elif self._graphs.find(*call):
            return
        start = perf_counter()
        if len(self._kinds) < _MOST_CAPTURES:
            self._kinds.setdefault(arguments.kind_of(*call[1:]), "")
        try:
            reasons = self._add_graphs(call, held, stale)
        except Exception as error:
            self._explain(error)
            raise
        self._captures, self._unused, self._waited = self._captures + 1, self._unused + 1, 0
        _collect_garbage(perf_counter() - start if reasons else 0)
        self._seconds += (seconds := perf_counter() - start)
        self.report.captured(reasons, seconds)

    def _add_graphs(self, call: Any, held: signals.Held, stale: str) -> list[str]:
        """Return the reason for each graph that had to be captured."""
        graphs, subject, reasons = self._graphs, self.name or "the model", []

        def add(call: Any, reason: str = "") -> Captured:
            if not (graph := graphs.load(shelf := kept.shelf_for(self.report, self.name, *call))):
                reason = reason or f"got another kind of call ({stale or graphs.misfit(*call)})"
                graph = graphs.capture(shelf, held, *call)
                reasons.append(f"{subject} {reason}")
            return graph

        if self._captures:
            add(call)
        elif add(call, "got its first call").is_large and (row := batch_of_one.first_row(call[1:])):
            # If a real call fails in the same way, that one will say so.
            with suppress(FailureError), settings.without_warnings():
                if not graphs.find(call[0], *row):
                    add((call[0], *row), "needs another for a batch of one")
        return reasons

    def _explain(self, error: Exception) -> None:
        """A failure may be this PyTorch's. On one that we have tested, our own errors surface."""
        if not isinstance(error, FailureError):
            is_about_a_name = isinstance(error, AttributeError | ImportError | TypeError)
            self._require_working_pytorch(is_in_doubt=is_about_a_name)
            if not self_check.is_tested():
                reason = f"its capture raised {type(error).__name__} on PyTorch {torch.__version__}"
                self.report.warn_of_single_layers(reason)
                raise FailureError(reason) from None
        elif error.is_doubtful:
            self._require_working_pytorch(is_in_doubt=True)
        elif not error.is_lasting:
            self._unused, self._waited = self._unused + 1, 0

    def _require_working_pytorch(self, is_in_doubt: bool) -> None:
        if reason := self_check.obstacle(is_in_doubt):
            self._failure = reason
            if reason != self_check.TOO_OLD:
                self.report.warn_of_single_layers(reason)
            raise FailureError(reason, is_lasting=False) from None


def _collect_garbage(seconds: float) -> None:
    """What Dynamo has left behind holds the model, and would stall a later request."""
    gc.collect(2 if seconds > _LONG_CAPTURE else 1)
    if seconds > _LONG_CAPTURE:
        pages.trim_heap()


def _drops_padding(module: nn.Module) -> bool:
    """Such an encoder gives 0 at padded positions, but not while Dynamo traces it."""
    return isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)


def _has_padding(*args: Any, src_key_padding_mask: Any = None, **kwargs: Any) -> bool:
    return src_key_padding_mask is not None or any(mask is not None for mask in args[2:3])


def _named_children(module: nn.Module, prefix: str) -> list[tuple[str, nn.Module]]:
    return [(f"{prefix}.{name}".lstrip("."), child) for name, child in module.named_children()]


def install(module: nn.Module, report: Report, name: str) -> None:
    """Capture `module` when it is called. If it is only a container, capture its children."""
    is_layer = eligibility.base_class(module) or isinstance(module, nn.MultiheadAttention)
    if is_layer or not any(map(eligibility.has_products, module.modules())):
        return
    if _drops_padding(module) and type(module).forward is not nn.TransformerEncoder.forward:
        return
    is_container = type(module).forward is nn.Module.forward or "forward" in vars(module)
    if not is_container and not any(_drops_padding(m) for m in module.modules() if m is not module):
        CapturedForward(module, report, name)
    elif not isinstance(vars(module).get("forward"), CapturedForward):
        for child_name, child in _named_children(module, name):
            install(child, report, child_name)

"""Find and store the captures of one module, for calls with the same arguments' names and types."""

from __future__ import annotations

import errno
import os
import pickle
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from primitive_cache.errors import InputError
from primitive_cache.recordings import folder as folders
from primitive_cache.recordings.folder import CAPTURE, PLANS, Folder
from primitive_cache.torch import lowering
from primitive_cache.torch.capture import guards, private_api, settings, signals
from primitive_cache.torch.capture.assumptions import Assumptions
from primitive_cache.torch.capture.captured import Capture, Captured, scope_of
from primitive_cache.torch.capture.kept import likeness, pickling
from primitive_cache.torch.capture.kept.likeness import Likeness, digest
from primitive_cache.torch.capture.kept.plans import UsedPlans
from primitive_cache.torch.capture.shape_guards import ShapeGuards
from primitive_cache.torch.report import Report
from primitive_cache.torch.weights import offload

_WARMING = 0.1  # Of the time that the capture took.
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM


class _File(NamedTuple):
    """It is stored as a plain tuple, which any version can open."""

    versions: dict[str, str]
    #: The digest of each source file that was traced.
    sources: dict[str, str]
    sizes: str
    likeness: str
    seconds: float
    #: The capture, the list of its guards, and what it has told the report.
    body: bytes


def _warn(message: str) -> None:
    warnings.warn(f"PRIMITIVE_CACHE_DIR: {message}", RuntimeWarning, stacklevel=2)


def shelf_for(report: Report, name: str, *call: Any) -> Shelf | None:
    if (folder := folders.configured()) is None:
        return None
    if reason := folder.obstacle():
        _warn(f"{folder.path} is not used, because it {reason}: name a folder of your own")
        return None
    return Shelf(folder, report, name, call)


class Shelf:
    def __init__(self, folder: Folder, report: Report, name: str, call: Any) -> None:
        self._folder, self._report, self._name, self._call = folder, report, name, call
        module, args, kwargs = call
        weights = [(key, w.shape, w.dtype, offload.is_frozen(w)) for key, w in _named(module)]
        given = [(key, type(x).__qualname__) for key, x in (*enumerate(args), *kwargs.items())]
        options = name, report.precision, report.skips_padding
        self._prefix = digest((type(module).__qualname__, options, weights, given))[:16]

    def load(self) -> Captured | None:
        """Return a graph that fits the call. If none does, warn of a broken or outdated file."""
        problems = []
        for path, _ in self._folder.files(f"{self._prefix}-*{CAPTURE}"):
            try:
                if graph := self._opened(path):
                    return graph
            except FileNotFoundError:  # Another process has made room.
                continue
            except (InputError, OSError) as error:
                problems.append(f"{path} {error}")
        if problems:
            _warn(f"{problems[0]}, so the model is captured again")
        return None

    def _opened(self, path: Path) -> Captured | None:
        versions, *rest = pickle.loads(self._folder.read(path))
        if changed := [key for key, own in likeness.versions().items() if versions.get(key) != own]:
            raise InputError(f"is from another version of {changed[0]}")
        file = _File(versions, *rest)
        if changed := sorted(file.sources.items() - likeness.of_files(file.sources).items()):  # type: ignore[arg-type]
            raise InputError(f"is outdated, since {changed[0][0]} has changed")
        if (
            "G[" not in file.sizes
            and ShapeGuards(file.sizes).failure(scope_of({}, *self._call)) != ""
        ):
            return None
        try:
            with settings.without_collections():
                graph, findings = self._rebuilt(file)
        except Exception as error:  # It names what this model or program does not have.
            if signals.is_from_handler(error):
                raise
            return None
        if graph:
            self._report.adopt(findings)
            with suppress(OSError):
                os.utime(path)
            self._track(graph, path).warm(_WARMING * file.seconds)
        return graph

    def _rebuilt(self, file: _File) -> tuple[Captured | None, Any]:
        capture, state, findings = pickling.loads(file.body, self._report)
        scope, entries = scope_of(capture.names, *self._call), list[Any]()

        def select(given: Sequence[Any]) -> list[bool]:
            entries.extend(given)
            return guards.are_needed(given)

        lowering.require_stock(capture.functions)
        checks = guards.Guards(dynamo := private_api.load(), state, capture.traced, scope, select)
        assumptions = Assumptions(entries, capture.traced, capture.functions, scope)
        is_alike = Likeness(capture).of_guards(entries, assumptions) == file.likeness
        entries.clear()
        graph = Captured(dynamo, capture, checks, assumptions) if is_alike else None
        return graph if graph and graph.fits(*self._call) else None, findings

    def store(
        self, graph: Captured, capture: Capture, state: Any, entries: Sequence[Any], seconds: float
    ) -> None:
        """`state` and `entries` are those of its guards. The graph must not have run yet."""
        sources = likeness.of_files({code.co_filename for code in capture.traced})
        try:
            own = (alike := Likeness(capture)).of_guards(entries, graph.assumptions)
            if unknown := alike.unknown(sources):
                raise pickle.PicklingError(f"a change to {unknown[0]} would go unnoticed")
            pickling.require_named(capture.names)
            body = pickling.dumps((capture, state, self._report.findings(self._name)))
        except Exception as error:  # Pickling runs code of any class that the graph names.
            if signals.is_from_handler(error):
                raise
            self._report.did_not_keep(self._name, str(error))
            return
        file = _File(likeness.versions(), sources, capture.sizes, own, seconds, body)
        path = self._folder.path / f"{self._prefix}-{digest(file[:4])[:16]}{CAPTURE}"
        try:
            self._folder.write(path, pickle.dumps(tuple(file)))
        except (OSError, InputError) as error:
            self._report.did_not_keep(self._name, str(error))
            if getattr(error, "errno", None) not in _READ_ONLY or not self._folder.path.is_dir():
                _warn(f"a capture was not kept in {self._folder.path}: {error}")
        else:
            self._track(graph, path)

    def _track(self, graph: Captured, path: Path) -> UsedPlans:
        plans = UsedPlans(self._folder, path.with_suffix(PLANS))
        if graph.loader:
            plans.attach(graph.loader)
        return plans


def _named(module: Any) -> list[tuple[str, Any]]:
    return [(k, w) for k, w in module.named_parameters() if not nn.parameter.is_lazy(w)]

"""Digests of all that a capture depends on, which are equal in processes that may share it."""

from __future__ import annotations

import builtins
import enum
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from primitive_cache.backends.onednn.binding import library
from primitive_cache.torch import eligibility
from primitive_cache.torch.capture.arguments import CONSTANTS
from primitive_cache.torch.capture.assumptions import Assumptions
from primitive_cache.torch.capture.captured import Capture
from primitive_cache.torch.stand_in import StandIn

#: These read no more of a value than its class, and what their own text says.
_OF_CLASSES = {"TYPE_MATCH", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "DUPLICATE_INPUT"}
_OF_CLASSES |= {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SEQUENCE_LENGTH", "NONE_MATCH"}
_ADDRESS = re.compile(r"(?<=, )\d{4,}(?=\))|(?<= at )0x\w+|(?<=== )\d{4,}$")
_PLAIN = int, float, str, tuple, enum.Enum, torch.dtype
_FIXED = *_PLAIN, FunctionType, type
_DEPTH = 8


def digest(value: Any) -> str:
    return hashlib.sha256(value if type(value) is bytes else ascii(value).encode()).hexdigest()


def of_files(names: Iterable[str]) -> dict[str, str]:
    return {name: digest(Path(name).read_bytes()) for name in names if Path(name).is_file()}


@functools.cache
def versions() -> dict[str, str]:
    root, lib = Path(__file__).parents[3], library.load()
    sources = sorted(
        p for part in ("torch", "graph", "ops", "ir") for p in (root / part).rglob("*.py")
    )
    return {
        "Python": sys.version,
        "PyTorch": f"{torch.__version__} {torch.version.git_version}",
        "oneDNN or the CPU": f"{lib.version} {lib.isa}",
        "primitive-cache": digest(b"".join(map(Path.read_bytes, sources))),
    }


class Likeness:
    """Describes live objects without their addresses, since a file on disk may have changed."""

    def __init__(self, capture: Capture) -> None:
        traced = capture.traced
        #: Dynamo calls a function with `assume_constant_result`, and names its result after it.
        self._results = {k for k, v in capture.names.items() if isinstance(v, CONSTANTS)} - {
            "__name__"
        }
        self._traced, self._names = set(traced), {code.co_name for code in traced} | {"forward"}
        self._read = {name for code in traced for name in code.co_names}
        self._builtins = self._read & vars(builtins).keys() - {"_"}
        self._classes: dict[type, str] = {}
        self._code: dict[CodeType, str] = {}

    def of_guards(self, entries: Sequence[Any], assumptions: Assumptions) -> str:
        found, firsts = [], dict[int, str]()
        for entry in sorted(entries, key=lambda entry: entry.orig_guard.name):
            guard, value = entry.orig_guard, entry.value
            texts = sorted({_ADDRESS.sub("", text) for text in guard.code_list or ()})
            if entry.guard_type in _OF_CLASSES or not entry.has_value:
                own: Any = self._of_class(type(value))
            elif entry.guard_type.endswith("KEYS_MATCH"):
                own = self._of_class(type(value)), self._of(list(value))
            else:
                own = self._of(value)
            if "ID_MATCH" in entry.derived_guard_types and type(value) is not MethodType:
                own = own, firsts.setdefault(id(value), guard.name)
            if type(value) is FunctionType and value.__name__ in self._results:
                own = own, self._result_of(value)
            found.append(ascii((guard.name, entry.guard_type, texts, own)))
        return digest((sorted(found), self._of(assumptions.described())))

    def unknown(self, files: dict[str, str]) -> list[str]:
        """Return the traced functions that neither these files nor the guards so far cover."""
        left = (c for c in self._traced if c.co_filename not in files and c not in self._code)
        return [*(code.co_qualname for code in left), *self._results]

    def _result_of(self, function: FunctionType) -> Any:
        if inspect.signature(function).parameters:
            return None
        self._results.remove(function.__name__)
        return self._of(function())

    def _of_code(self, code: CodeType) -> str:
        if code not in self._code:
            names = code.co_names, code.co_varnames, code.co_freevars, code.co_exceptiontable
            counts = code.co_argcount, code.co_kwonlyargcount, code.co_flags
            self._code[code] = digest((code.co_code, self._of(code.co_consts), names, counts))
        return self._code[code]

    def _of_class(self, kind: type) -> str:
        if kind not in self._classes:
            self._classes[kind] = name = f"{kind.__module__}.{kind.__qualname__}"
            members = [
                (base.__qualname__, key, self._of(member))
                for base in kind.__mro__
                for key, member in vars(base).items()
                if self._is_used(key, member)
            ]
            self._classes[kind] = digest((name, [b.__qualname__ for b in kind.__mro__], members))
        return self._classes[kind]

    def _is_used(self, name: str, member: Any) -> bool:
        if not isinstance(member, FunctionType | property | staticmethod | classmethod):
            return name in self._read and isinstance(member, _PLAIN)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if eligibility.is_stock(function):  # Its version settles that. A capture patches some.
            return False
        return name in self._names or getattr(function, "__code__", None) in self._traced

    def _parts(self, function: FunctionType) -> Iterator[Any]:
        """Dynamo does not guard that no global hides a builtin, or a new object's methods."""
        yield from (function.__code__, getattr(function, "__wrapped__", None))
        if function.__code__ in self._traced:
            yield from (function.__defaults__, function.__kwdefaults__)
            yield sorted(self._builtins & function.__globals__.keys())
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    yield cell.cell_contents if isinstance(cell.cell_contents, _FIXED) else None

    def _of(self, value: Any, depth: int = _DEPTH) -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [self._of(item, depth - 1) for item in items] if depth else []

        if type(value) in CONSTANTS:
            return repr(value)
        if isinstance(value, type):
            return self._of_class(value)
        kind = self._of_class(type(value))
        if isinstance(value, StandIn | nn.Module):
            return kind
        if isinstance(value, Tensor):
            flags = value.requires_grad, value.is_conj(), value.is_neg(), value.is_nested
            return kind, value.dtype, value.device, value.layout, value.ndim, flags
        if isinstance(value, CodeType):
            return self._of_code(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, FunctionType):
            return value.__module__, value.__qualname__, each(self._parts(value))
        if isinstance(value, MethodType | staticmethod | classmethod | property):
            return each([value.fget if isinstance(value, property) else value.__func__])
        if isinstance(value, tuple | list | dict):
            return kind, each(value.items() if isinstance(value, dict) else value)
        if isinstance(value, set | frozenset):
            return kind, sorted(map(ascii, each(value)))
        if isinstance(value, enum.Enum):
            return kind, value.name, each([value.value])
        is_opaque = _ADDRESS.search(text := repr(value))
        attributes = getattr(value, "__dict__", {}).items() if is_opaque else ()
        return kind, _ADDRESS.sub("", text) if is_opaque else text, each(attributes)

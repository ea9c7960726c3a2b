"""Environment variables, as pydantic models."""

from __future__ import annotations

import difflib
import logging
import os
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
)

from primitive_cache.errors import ConfigError
from primitive_cache.policies import registry

_PREFIX = "PRIMITIVE_CACHE_"
# What oneDNN and MXNet call it, which no likeness of spelling would find.
_SYNONYMS = {"CAPACITY": "SIZE", "NUM": "SIZE"}
_BOOLEAN = "true or false (also 1 or 0, on or off, yes or no)"
_SIZE = "auto, a number of entries, -1 (unbounded) or 0 (off)"
_BYTES = "a positive number of bytes, such as 1000000, 256MiB or 1GB"


def parse_size(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(Annotated[int, Field(ge=-1)]).validate_python(text.strip())
    except ValidationError:
        raise ValueError(f"expected {_SIZE}") from None


def parse_bytes(text: str) -> int:
    try:
        # pydantic reads the longest prefix that makes sense, and would take "1,5GB" for 1 byte.
        whole = TypeAdapter(Annotated[str, Field(pattern=r"^\d*\.?\d+\s*[A-Za-z]*$")])
        nbytes = TypeAdapter(ByteSize).validate_python(whole.validate_python(text.strip()))
    except (ValidationError, OverflowError):
        nbytes = ByteSize(0)
    if nbytes <= 0:
        raise ValueError(f"expected {_BYTES}")
    return int(nbytes)


def _variable(default: Any, *names: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*names), validate_default=False)


class FileSettings(BaseModel):
    record: str | None = _variable(None, "PRIMITIVE_CACHE_RECORD")
    profile: str | None = _variable(None, "PRIMITIVE_CACHE_PROFILE")
    warm: str | None = _variable(None, "PRIMITIVE_CACHE_WARM")


class CacheSettings(FileSettings):
    enabled: bool = _variable(True, "PRIMITIVE_CACHE_ENABLED", "MXNET_MKLDNN_CACHE_ENABLED")
    size: Annotated[int | Literal["auto"], BeforeValidator(parse_size)] = _variable(
        "auto",
        "PRIMITIVE_CACHE_SIZE",
        "MXNET_MKLDNN_CACHE_SIZE",
        "MXNET_MKLDNN_CACHE_NUM",
        "MXNET_ONEDNN_CACHE_NUM",
    )
    max_bytes: Annotated[int | None, BeforeValidator(parse_bytes)] = _variable(
        None, "PRIMITIVE_CACHE_MAX_BYTES"
    )
    policy: Annotated[str, BeforeValidator(registry.checked)] = _variable(
        registry.DEFAULT, "PRIMITIVE_CACHE_POLICY"
    )

    @property
    def arguments(self) -> dict[str, Any]:
        """What a cache needs to be this one."""
        size = self.size if self.enabled else 0
        return {"size": size, "max_bytes": self.max_bytes, "policy": self.policy}


class FolderSettings(BaseModel):
    dir: str | None = _variable(None, "PRIMITIVE_CACHE_DIR")
    dir_max_bytes: Annotated[int, BeforeValidator(parse_bytes)] = _variable(
        256 << 20, "PRIMITIVE_CACHE_DIR_MAX_BYTES"
    )


class LibrarySettings(BaseModel):
    libdnnl: str | None = _variable(None, "PRIMITIVE_CACHE_LIBDNNL")
    keep_onednn_cache: bool = _variable(False, "PRIMITIVE_CACHE_KEEP_ONEDNN_CACHE")
    conda_prefix: str | None = _variable(None, "CONDA_PREFIX")
    #: The command `record` sets this, and so gets none of our primitives in a framework's log.
    is_silenced: bool = _variable(False, "_PRIMITIVE_CACHE_SILENCED")


_S = TypeVar("_S", bound=BaseModel)


def _read(kind: type[_S]) -> _S:
    """Letter case and surrounding spaces do not matter, and a blank variable counts as unset."""
    given = {name.upper(): text.strip() for name, text in os.environ.items() if text.strip()}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = (
            f"{problem['loc'][0]}={problem['input']!r}: "
            f"{problem.get('ctx', {}).get('error', f'expected {_BOOLEAN}')}"
            for problem in error.errors()
        )
        raise ConfigError("; ".join(problems)) from None


def cache_settings() -> CacheSettings:
    return _read(CacheSettings)


def file_settings() -> FileSettings:
    return _read(FileSettings)


def folder_settings() -> FolderSettings:
    return _read(FolderSettings)


def library_settings() -> LibrarySettings:
    return _read(LibrarySettings)


def warn_of_unknown_variables() -> None:
    known = [
        name.upper()
        for kind in (CacheSettings, FolderSettings, LibrarySettings)
        for name in kind.model_fields
    ]
    known = [name for name in known if name not in ("CONDA_PREFIX", "IS_SILENCED")]
    for name, text in os.environ.items():
        suffix = name.upper().removeprefix(_PREFIX)
        if name.upper().startswith(_PREFIX) and suffix not in known and text.strip():
            nearest = _SYNONYMS.get(suffix) or difflib.get_close_matches(suffix, known, 1, 0)[0]
            logging.getLogger("primitive_cache").warning(
                "%r is no variable of primitive-cache. Did you mean %s?", name, _PREFIX + nearest
            )


def child_environment(**changes: str) -> dict[str, str]:
    """Return this process's environment with `changes`, for a command that it starts."""
    return {**os.environ, **changes}

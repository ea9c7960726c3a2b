"""Environment variables, as pydantic settings."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource

from primitive_cache.policies import registry

_BOOLEAN = "true or false (also 1 or 0, on or off, yes or no)"
_SIZE = "auto, a number of entries, -1 (unbounded) or 0 (off)"
_BYTES = "a positive number of bytes, such as 1000000, 256MiB or 1GB"


class ConfigError(ValueError):
    """An environment variable has a value that is not allowed."""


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


class _Trimmed(EnvSettingsSource):
    """The environment without surrounding spaces. A blank variable counts as unset."""

    def _load_env_vars(self) -> dict[str, str]:
        pairs = super()._load_env_vars().items()
        return {name: value.strip() for name, value in pairs if value and value.strip()}


class _Settings(BaseSettings):
    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (_Trimmed(settings_cls),)


class ObserverSettings(_Settings):
    record: str | None = _variable(None, "PRIMITIVE_CACHE_RECORD")
    profile: str | None = _variable(None, "PRIMITIVE_CACHE_PROFILE")


class CacheSettings(ObserverSettings):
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
    policy: Annotated[str, BeforeValidator(registry.canonical)] = _variable(
        registry.DEFAULT, "PRIMITIVE_CACHE_POLICY"
    )
    warm: str | None = _variable(None, "PRIMITIVE_CACHE_WARM")


class LibrarySettings(_Settings):
    libdnnl: str | None = _variable(None, "PRIMITIVE_CACHE_LIBDNNL")
    keep_onednn_cache: bool = _variable(False, "PRIMITIVE_CACHE_KEEP_ONEDNN_CACHE")
    conda_prefix: str | None = _variable(None, "CONDA_PREFIX")


_S = TypeVar("_S", bound=_Settings)


def _read(kind: type[_S]) -> _S:
    try:
        return kind()
    except ValidationError as error:
        present = _Trimmed(kind).env_vars
        problems = []
        for problem in error.errors():
            # pydantic names a field's first alias, which may not be the one that was set.
            aliases: Any = (field.validation_alias for field in kind.model_fields.values())
            names = next(a.choices for a in aliases if problem["loc"][0] in a.choices)
            name = next(name for name in names if name.lower() in present)
            reason = problem.get("ctx", {}).get("error", f"expected {_BOOLEAN}")
            problems.append(f"{name}={problem['input']!r}: {reason}")
        raise ConfigError("; ".join(problems)) from None


def cache_settings() -> CacheSettings:
    return _read(CacheSettings)


def observer_settings() -> ObserverSettings:
    return _read(ObserverSettings)


def library_settings() -> LibrarySettings:
    return _read(LibrarySettings)


def child_environment(**changes: str) -> dict[str, str]:
    """Return this process's environment with `changes`, for a command that it starts."""
    return {**os.environ, **changes}

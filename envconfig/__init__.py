"""The only code that reads the environment. Importing it loads pydantic, so do that late."""

from primitive_cache.envconfig.settings import (
    ConfigError,
    cache_settings,
    child_environment,
    library_settings,
    observer_settings,
    parse_bytes,
    parse_size,
)

__all__ = [
    "ConfigError",
    "cache_settings",
    "child_environment",
    "library_settings",
    "observer_settings",
    "parse_bytes",
    "parse_size",
]

"""The only code that reads the environment. Importing it loads pydantic, so do that late."""

from primitive_cache.envconfig.settings import (
    FileSettings,
    cache_settings,
    child_environment,
    file_settings,
    folder_settings,
    library_settings,
    parse_bytes,
    parse_size,
    warn_of_unknown_variables,
)

__all__ = [
    "FileSettings",
    "cache_settings",
    "child_environment",
    "file_settings",
    "folder_settings",
    "library_settings",
    "parse_bytes",
    "parse_size",
    "warn_of_unknown_variables",
]

"""Every exception class. Users catch the built-in ones that these derive from."""


class ConfigError(ValueError):
    """An environment variable has a value that is not allowed."""


class InputError(ValueError):
    """A file or an argument cannot be used. The message says why."""


class LibraryError(ImportError):
    """No usable oneDNN."""


class PolicyError(RuntimeError):
    """An eviction policy broke its contract."""


class UnsupportedError(NotImplementedError):
    """The backend, or this machine, has no kernel for a valid request."""


class RefusalError(Exception):
    """The message says why a framework's own code must answer a call, and not a plan."""


class LargeInputError(RefusalError):
    """A plan with Winograd's convolution refuses an input that one without would take."""

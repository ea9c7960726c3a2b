"""The command line: one module per command."""

from primitive_cache.bench.cli.parser import main

__all__ = ["main"]

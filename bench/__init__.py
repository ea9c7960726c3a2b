"""Streams, simulation, live replay, advice, reports and the command line."""

from primitive_cache import old_paths
from primitive_cache.bench.simulation.simulator import simulate

old_paths.install(__name__)

__all__ = ["simulate"]

"""Streams, simulation, live replay, advice, reports and the command line."""

from primitive_cache.bench.simulation.simulator import simulate

__all__ = ["simulate"]

"""The recorder, the profiler and metrics."""

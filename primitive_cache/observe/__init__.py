"""Recording, profiling, warm starts and metrics."""

"""What a program's cache costs, and what to set."""

from primitive_cache.bench.advice.advisor import SAMPLE, Advice, advise

__all__ = ["SAMPLE", "Advice", "advise"]

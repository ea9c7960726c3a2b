"""What a program's cache costs, and what to set."""

from primitive_cache.bench.advice.capacity import DEFAULT_PRICE, ONEDNN_DEFAULT, Advice, advise

__all__ = ["DEFAULT_PRICE", "ONEDNN_DEFAULT", "Advice", "advise"]

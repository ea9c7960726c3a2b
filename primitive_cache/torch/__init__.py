"""Run a PyTorch model's convolutions and linear layers on our operators, for CPU inference."""

from primitive_cache.torch import migrations
from primitive_cache.torch.api import optimize, repack, seal, stats, summary
from primitive_cache.torch.comparison import Comparison, compare

migrations.install()

__all__ = ["Comparison", "compare", "optimize", "repack", "seal", "stats", "summary"]

"""Run a PyTorch model's convolutions and linear layers on our operators, for CPU inference."""

from primitive_cache.torch import migrations
from primitive_cache.torch.api import optimize, repack, stats, summary

migrations.install()

__all__ = ["optimize", "repack", "stats", "summary"]

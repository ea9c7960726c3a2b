"""Run a PyTorch model's convolutions and linear layers on our operators, for CPU inference."""

from primitive_cache import old_paths
from primitive_cache.torch.conversion import optimize, repack, summary

old_paths.install(__name__)

__all__ = ["optimize", "repack", "summary"]

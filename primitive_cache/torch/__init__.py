"""Run a PyTorch model's convolutions and linear layers on our operators, for CPU inference."""

from primitive_cache.torch.conversion import optimize, repack, summary

__all__ = ["optimize", "repack", "summary"]

"""Capture a module's `forward` with Dynamo. No other folder names `torch._dynamo`."""

from primitive_cache.torch.capture.forward import CapturedForward, install
from primitive_cache.torch.capture.self_check import obstacle

__all__ = ["CapturedForward", "install", "obstacle"]

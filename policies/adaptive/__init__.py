"""The default policy."""

from primitive_cache.policies.adaptive.policy import Adaptive

__all__ = ["Adaptive"]

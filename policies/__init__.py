"""Eviction policies. To add one, subclass `Policy`."""

from primitive_cache.policies.base import Entry, Policy

__all__ = ["Entry", "Policy"]

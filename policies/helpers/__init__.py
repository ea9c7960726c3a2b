"""Data structures that several policies share."""

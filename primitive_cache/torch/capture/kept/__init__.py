"""Keep captures on disk, for later processes."""

from primitive_cache.torch.capture.kept.shelf import Shelf, shelf_for

__all__ = ["Shelf", "shelf_for"]

"""What models that were saved in the first form name. Their traced graphs are read and dropped."""

from __future__ import annotations

from typing import Any

from primitive_cache.torch.capture import CapturedForward

GraphForward = CapturedForward


class _Dropped:
    def __new__(cls, *fields: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        """It is not kept."""


Fused = Step = Ref = Snapshot = _Dropped
attribute = call_method = identity = gelu = max_pool2d = _Dropped

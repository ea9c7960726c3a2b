"""The names that models saved by releases e5c9e04 and 644a6ae refer to."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from torch import nn

from primitive_cache.torch import stored
from primitive_cache.torch.capture import CapturedForward
from primitive_cache.torch.single_layers import LayerForward


class _Dropped:
    """A traced graph or a layer's packed state. It is read, and made again when it is needed."""

    def __new__(cls, *fields: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        """It is not kept."""

    def __getattr__(self, name: str) -> Any:
        """A pickle looks bound methods up as it loads."""
        return _Dropped


@stored.restores("scriptable")
class _Scriptable:
    """Release 644a6ae left this on modules, in front of their class's `__prepare_scriptable__`."""

    def __call__(self, module: nn.Module) -> Any:
        own = getattr(type(module), "__prepare_scriptable__", None)
        return own(module) if own else module

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.restore, ("scriptable",)


def _dropped(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, _Dropped)


# 644a6ae also names `capture.CapturedForward` and `report.Report`, which are still there.
_MODULES: dict[str, dict[str, Any]] = {
    "conversion": {"_scriptable": _Scriptable()},
    "replacement": {"LayerForward": LayerForward, **_dropped("Kernel")},
    "kernels": {"LayerForward": LayerForward, **_dropped("Kernel", "is_channels_last")},
    "standins": _dropped("gelu", "max_pool2d"),
    "steps": {
        "GraphForward": CapturedForward,
        **_dropped("Fused", "Step", "Ref", "attribute", "call_method", "identity"),
    },
    "tracing": _dropped("Snapshot"),
}


def install() -> None:
    for name, contents in _MODULES.items():
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module).update(contents)

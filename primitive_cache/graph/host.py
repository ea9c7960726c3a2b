"""What a plan asks of its host, which is the framework that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from primitive_cache.ir.tensors import Tensor

#: A view of a plan's memory. It is valid only until the host returns.
View = NDArray[Any] | None


class Host(Protocol):
    """Serves one run of a plan. Its kernels take any size, and create nothing."""

    def compute(self, name: str, options: Sequence[Any], *arrays: View) -> None:
        """Write the result of one of the graph's operations or functions to the last array."""

    def call(self, operands: Sequence[View], results: Sequence[Tensor], shelf: int) -> list[int]:
        """Run the graph's next "call", and return the addresses of results that have these forms.

        They must stay valid until a later call names the same `shelf`.
        """

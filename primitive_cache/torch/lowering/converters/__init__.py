"""PyTorch's operations as nodes of our graphs, with a file for each family.

A converter takes an operation's node and arguments, and returns a node whose leaves are still
Dynamo's. For a case that plans lack, it raises `RefusalError` with the reason.
"""

from primitive_cache.torch.lowering.converters import (  # noqa: F401  They register themselves.
    layouts,
    normalization,
    pointwise,
    pooling,
    products,
    recurrence,
)
from primitive_cache.torch.lowering.converters.registry import (
    RESHAPES,
    SPLITS,
    Fixed,
    Made,
    Table,
    convert,
    is_converted,
    require,
)

__all__ = ["RESHAPES", "SPLITS", "Fixed", "Made", "Table", "convert", "is_converted", "require"]

"""Rewrites of a graph from Dynamo, in PyTorch's own terms, before it is cut into subgraphs."""

from primitive_cache.torch.lowering.passes.attention_layers import expand_attention_layers
from primitive_cache.torch.lowering.passes.attention_operands import simplify_attention
from primitive_cache.torch.lowering.passes.redundancy import (
    drop_idle,
    drop_unread,
    join_equal_views,
    name_shapes,
)
from primitive_cache.torch.lowering.passes.token_selection import select_early
from primitive_cache.torch.lowering.passes.writes import mark_private_writes

#: They run in this order.
PASSES = (
    expand_attention_layers,
    drop_idle,
    name_shapes,
    select_early,
    join_equal_views,
    mark_private_writes,
    simplify_attention,
    drop_unread,
)

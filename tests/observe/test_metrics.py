import numpy as np

import primitive_cache as pc
from primitive_cache.observe.metrics import Collector


def test_metrics(cache):
    from prometheus_client import CollectorRegistry

    (registry := CollectorRegistry()).register(Collector())
    layer = pc.Linear(np.ones((4, 8), np.float32))
    for rows in (1, 2, 1, 1, 2):
        layer(np.ones((rows, 8), np.float32))
    assert registry.get_sample_value("primitive_cache_hits_total") == 3
    assert registry.get_sample_value("primitive_cache_misses_total") == 2
    assert registry.get_sample_value("primitive_cache_bytes") == cache.stats().nbytes > 0
    weights = registry.get_sample_value("primitive_cache_memory_bytes", {"kind": "weights"})
    assert weights == pc.memory().weights.current >= layer.weight.nbytes

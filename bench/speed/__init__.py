"""Speed and memory beside peers: `python -m primitive_cache.bench.speed`."""

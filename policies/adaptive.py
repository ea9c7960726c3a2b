from primitive_cache.policies.lru import LeastRecentlyUsed
class Adaptive(LeastRecentlyUsed): pass

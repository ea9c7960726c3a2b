"""Run graphs on NumPy arrays, with no framework."""

import numpy as np

from primitive_cache.backends.onednn import arena
from primitive_cache.backends.onednn.plan import address
from primitive_cache.caching.context import current
from primitive_cache.graph import entries, passes
from primitive_cache.graph.ir import Node
from primitive_cache.graph.serialize import text_of
from primitive_cache.graph.weights import Recipe, substituted
from primitive_cache.ir.key import Geometry

pool = arena.shared_pool()  # It outlives each test's plans, and so does its poison.
_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "matmul": np.matmul}


def poison():
    """Fill the arena that the next request gets with NaN."""
    (taken := pool.take()).reserve(1 << 20)
    np.frombuffer(taken._memory, np.uint8)[:] = 255
    pool.idle.append(taken)


def plans():
    """Return the plans in the cache, the latest last."""
    return [current().find(key).plan for key in list(current().slots)]


def part_kinds():
    """Name each part in the cache by its descriptor, or by the function that describes it."""
    keys = [key for _, key in current().parts.by_key]
    return [getattr(k[0], "__name__", "") if type(k) is tuple else type(k).__name__ for k in keys]


def weight(*shape):
    array = np.random.default_rng(shape).standard_normal(shape, "float32")
    array /= np.float32(np.sqrt(array[0].size))
    return Node.weight(shape, Recipe(lambda: array, ()))


def array_of(node):
    return np.asarray(substituted(node.recipe, lambda leaf: leaf, is_evaluated=True), order="C")


def convolution(x, filter, stride=1, padding=0, extra=None):
    spatial = len(filter.shape) - 2
    stride, padding, dilation = ((n,) * spatial for n in (stride, padding, 1))
    geometry = Geometry(spatial, stride, padding, dilation, 1, extra)
    return Node("convolution", [x, filter, None, None], (geometry,))


def output(node, ndim):
    return Node("output", [node], (tuple(range(ndim)),))


class Host:
    def __init__(self, functions):
        self.functions, self.shelves = iter(functions), {}

    def compute(self, name, options, *arrays):
        if name == "copy":
            arrays[1][...] = arrays[0]
        else:
            _UFUNCS[name](*arrays[:-1], out=arrays[-1])

    def call(self, operands, results, shelf):
        found = next(self.functions)(*operands)
        for old in self.shelves.get(shelf, ()):
            old.fill(np.nan)
        self.shelves[shelf] = [_laid_out(form) for form in results]
        for array, values in zip(self.shelves[shelf], found, strict=True):
            array[...] = values
        return list(map(address, self.shelves[shelf]))


def _laid_out(form):
    strides = [4 * stride for stride in form.strides]
    return np.ndarray(form.shape, "float32", np.empty(form.size, "float32"), 0, strides)


class Runner:
    def __init__(self, *nodes):
        self.graph, self.fusions = passes.fuse(nodes)
        self.text, self.host = text_of(self.graph.nodes), None

    def __call__(self, *inputs, sizes=(), calls=()):
        forms = [(x.shape, tuple(s // x.itemsize for s in x.strides), x.dtype.name) for x in inputs]
        entry = entries.find((self.text, sizes, *forms))
        arrays = list(map(array_of, self.graph.with_op("weight")))
        wanted = entry.plan.bound.wanted.each
        weights = [
            packing.pack(arrays[at]).array if packing else arrays[at] for at, packing, _ in wanted
        ]
        results, lease, self.host = (
            list(map(_laid_out, entry.plan.outputs)),
            arena.Lease(),
            Host(calls),
        )
        poison()
        entry.run([*map(address, (*inputs, *results))], [*map(address, weights)], self.host, lease)
        lease.end()
        return results

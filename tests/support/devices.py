"""Put test data on a backend, in the layouts that users have."""

import numpy as np

_TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
LAYOUTS = "plain", "permuted", "channels_last", "sliced", "cropped", "reversed", "shifted"


def each_array(function, value):
    if isinstance(value, list | tuple):
        return type(value)(each_array(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) else value


class Backend:
    def __init__(self, xp, dtype):
        self.xp = xp
        self.dtype = np.dtype(dtype)
        self.is_cpu = xp is np

    def put(self, values, layout="plain", rng=None):
        """Return `values` on the device. NaN fills whatever lies between the elements."""
        dtype = bool if np.asarray(values).dtype == bool else self.dtype
        values = np.array(values, dtype, order="C")
        axes = list(range(values.ndim))
        if not axes or layout == "plain":
            return self.xp.asarray(values)
        if layout in ("permuted", "channels_last"):
            shuffled = axes[::-1] if rng is None else rng.permutation(axes)
            order = shuffled if layout == "permuted" else axes[:1] + axes[2:] + axes[1:2]
            stored = self.xp.asarray(values.transpose(order).copy())
            return stored.transpose(*np.argsort(order).tolist())
        if layout == "shifted":  # Dense, but not aligned for vectors.
            stored = np.concatenate([np.full(1, np.nan, dtype), values.ravel()])
            return self.xp.asarray(stored)[1:].reshape(values.shape)
        shape, index = {
            "sliced": ([2 * n for n in values.shape], [slice(None, None, 2)] * values.ndim),
            "cropped": ([n + 3 for n in values.shape], [slice(1, n + 1) for n in values.shape]),
            "reversed": (values.shape, [slice(None, None, -1)] * values.ndim),
        }[layout]
        stored = np.full(shape, np.nan, dtype)
        stored[tuple(index)] = values
        return self.xp.asarray(stored)[tuple(index)]

    def check(self, result, expected, scale=None):
        """Compare, relative to the largest value expected, or the largest of `scale`."""
        assert isinstance(result, self.xp.ndarray)
        assert (result.shape, result.dtype) == (np.shape(expected), self.dtype)
        actual = (result if self.is_cpu else result.get()).astype(np.float64)
        scale = expected if scale is None else scale
        scale = np.abs(scale).max(initial=1, where=np.isfinite(scale))
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=_TOLERANCES[self.dtype.name] * scale
        )

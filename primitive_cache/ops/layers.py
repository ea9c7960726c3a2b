"""Layers own their weights, packed once, and fuse bias, residual and activation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from numpy import ndarray

from primitive_cache.backends.onednn.backend import usable_precision
from primitive_cache.caching.context import current
from primitive_cache.dispatch import arrays, checks, nan, plans
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run_layer
from primitive_cache.dispatch.weights import LayerOptions, Weights
from primitive_cache.errors import InputError
from primitive_cache.ir.key import CPU, ConvolutionOptions, Geometry, LinearOptions
from primitive_cache.ir.tensors import Dims
from primitive_cache.ops import dense
from primitive_cache.ops.convolution import Ints, read_filter

#: A name such as "relu", or a name with its parameters: ("leaky_relu", 0.2), ("clamp", 0, 6).
ActivationSpec = str | tuple[Any, ...] | None


class Layer(ABC):
    """Holds a copy of its weights. It can be called from many threads, pickled and copied."""

    _options_type: ClassVar[type[LayerOptions]]

    def __init__(
        self,
        weight: Array,
        bias: Array,
        activation: ActivationSpec,
        *geometry: Geometry,
        rest: tuple[Any, ...] = (),
    ) -> None:
        activation = checks.plain(activation)
        if activation is not None:
            checks.read_activation(activation)
        # Pickles hold this as it is, so it stays a plain tuple: the first fields of the named one.
        self._options: tuple[Any, ...] = (*checks.plain(geometry), activation, True, *rest)
        self._load(weight, bias)

    def __call__(self, input: Array, residual: Array = None, *, out: Array = None) -> Array:
        """Return `activation(product + bias + residual)`."""
        weights, limit = self._loaded
        if limit is None:
            return run_layer(weights, input, residual, out)
        return nan.run_layer(weights, limit, input, residual, out)

    @property
    def _weights(self) -> Weights:
        return self._loaded[0]

    @property
    def weight(self) -> Array:
        """The weights, read-only (on a GPU, a copy). Assign to replace them."""
        return _exposed(self._weights.weight)

    @weight.setter
    def weight(self, weight: Array) -> None:
        self._load(weight, self._weights.bias)

    @property
    def bias(self) -> Array:
        """The bias or None, read-only (on a GPU, a copy). Assign to replace it."""
        return _exposed(self._weights.bias)

    @bias.setter
    def bias(self, bias: Array) -> None:
        self._load(self._weights.weight, bias)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_loaded"}
        return {**state, "_weights": (self._weights.weight, self._weights.bias)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "_weights"})
        self._load(*state["_weights"])

    def __repr__(self) -> str:
        weight = self._weights.weight
        activation = f"activation={self._weights.options.activation!r}"
        precision = self._weights.options.precision
        options = f"{activation}, precision={precision!r}" if precision else activation
        return f"<{type(self).__name__} {weight.shape} {weight.dtype}, {options}>"

    @abstractmethod
    def _outputs(self, weight: Dims, options: Any) -> int:
        """Validate the weights' shape against the options, and count the output channels."""

    def _load(self, weight: Array, bias: Array) -> None:
        current()  # A warm start from the environment belongs here, not in the first request.
        weight = arrays.adopt("weight", weight)
        device = arrays.device_of(weight)
        dtype = plans.check_dtype("weight", weight.dtype, arrays.backend_of(weight))
        options = self._options_type(*self._options)
        if options.precision and (device != CPU or dtype != "float32"):
            raise InputError(
                f"precision={options.precision!r} needs float32 weights on the CPU, "
                f"not {dtype} on {device}"
            )
        shape = (self._outputs(weight.shape, options),)
        if bias is not None:
            bias = arrays.adopt("bias", bias)
            if bias.shape != shape:
                raise InputError(f"bias must have shape {shape}, not {bias.shape}")
            if bias.dtype.name != dtype:
                raise TypeError(f"bias has dtype {bias.dtype}, but weight has {dtype}")
            if arrays.device_of(bias) != device:
                raise InputError(f"bias is on {arrays.device_of(bias)}, but weight is on {device}")
            bias = arrays.dense_copy(bias)
        weights = Weights(options, arrays.dense_copy(weight), bias, owned=True)
        self._loaded = weights, nan.input_limit(weights)


def _exposed(array: Array) -> Array:
    """Return weights so that a write, which the packed copies would miss, cannot reach them."""
    if type(array) is not ndarray:
        return array if array is None else arrays.dense_copy(array)
    view = array.view()
    view.flags.writeable = False
    return view


class Linear(Layer):
    """`linear` with fixed weights of shape (out_features, in_features).

    With the `precision` "int8" or "bfloat16" it multiplies in that. All arrays stay float32.
    """

    _options_type = LinearOptions

    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        *,
        activation: ActivationSpec = None,
        precision: str = "float32",
    ) -> None:
        super().__init__(weight, bias, activation, rest=(usable_precision(precision),))

    def _outputs(self, weight: Dims, options: Any) -> int:
        return dense.out_features(weight)


class _Filtering(Layer):
    _options_type = ConvolutionOptions
    _spatial: ClassVar[int]

    def _outputs(self, weight: Dims, options: Any) -> int:
        return read_filter(weight, options.geometry).out_channels


class _Conv(_Filtering):
    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        activation: ActivationSpec = None,
    ) -> None:
        geometry = Geometry(self._spatial, stride, padding, dilation, groups)
        super().__init__(weight, bias, activation, geometry)


class _ConvTranspose(_Filtering):
    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        activation: ActivationSpec = None,
    ) -> None:
        geometry = Geometry(self._spatial, stride, padding, dilation, groups, output_padding or 0)
        super().__init__(weight, bias, activation, geometry)


class Conv1d(_Conv):
    """`conv1d` with fixed weights."""

    _spatial = 1


class Conv2d(_Conv):
    """`conv2d` with fixed weights."""

    _spatial = 2


class Conv3d(_Conv):
    """`conv3d` with fixed weights."""

    _spatial = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with fixed weights."""

    _spatial = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with fixed weights."""

    _spatial = 2


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with fixed weights."""

    _spatial = 3

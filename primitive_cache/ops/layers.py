"""Layers own their weights, packed once, and fuse bias, residual and activation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from numpy import ndarray

from primitive_cache.context import current
from primitive_cache.events import listeners
from primitive_cache.ops import arrays, dense, dispatch, rules
from primitive_cache.ops.arrays import Array
from primitive_cache.ops.convolution import Ints, read_filter
from primitive_cache.ops.elementwise import read_activation
from primitive_cache.ops.weights import Weights
from primitive_cache.tensors import Dims

#: A name such as "relu", or a name with its parameters: ("leaky_relu", 0.2), ("clamp", 0, 6).
ActivationSpec = str | tuple[Any, ...] | None


def apply(weights: Weights, input: Array, residual: Array = None, out: Array = None) -> Array:
    """Run the layer that `weights` belongs to."""
    w = weights
    if (
        type(input) is ndarray
        and out is None
        and w.on_cpu
        and not listeners
        and input.flags.aligned
    ):
        if residual is None:
            added = None
        elif type(residual) is ndarray and residual.flags.aligned:
            added = residual.shape, residual.strides, residual.dtype
        else:
            return dispatch.run_carefully(
                w.name, w.options, (input, w.weight, w.bias, residual), None, w.supply
            )
        src = input.shape, input.strides, input.dtype
        threads = dispatch.team_size()
        plan = current()._find(
            (w.name, w.options, threads, src, w.weight_signature, w.bias_signature, added, None)
        )
        if plan is not None:
            packing = plan.packing
            weight = (
                w.weight
                if packing is None
                else (w.packed.get(packing.name) or w.pack(packing)).array
            )
            return plan((input, weight, w.bias, residual))
    return dispatch.run_carefully(
        w.name, w.options, (input, w.weight, w.bias, residual), out, w.supply
    )


class Layer(ABC):
    """Holds a copy of its weights. It can be called from many threads, pickled and copied."""

    _operator: ClassVar[str]

    def __init__(
        self, weight: Array, bias: Array, activation: ActivationSpec, *geometry: Any
    ) -> None:
        activation = dispatch.plain(activation)
        if activation is not None:
            read_activation(activation)
        self._options: tuple[Any, ...] = (*dispatch.plain(geometry), activation, True)
        self._load(weight, bias)

    def __call__(self, input: Array, residual: Array = None, *, out: Array = None) -> Array:
        """Return `activation(product + bias + residual)`."""
        return apply(self._weights, input, residual, out)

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
        return {**vars(self), "_weights": (self._weights.weight, self._weights.bias)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load(*state["_weights"])

    def __repr__(self) -> str:
        weight = self._weights.weight
        activation = f"activation={self._options[-2]!r}"
        return f"<{type(self).__name__} {weight.shape} {weight.dtype}, {activation}>"

    @abstractmethod
    def _outputs(self, weight: Dims) -> int:
        """Validate the weights' shape against the options, and count the output channels."""

    def _load(self, weight: Array, bias: Array) -> None:
        current()  # A warm start from the environment belongs here, not in the first request.
        weight = arrays.adopt("weight", weight)
        device = arrays.device_of(weight)
        dtype = rules.check_dtype(
            "weight", weight.dtype, dispatch.team_size() if device == "cpu" else device
        )
        shape = (self._outputs(weight.shape),)
        if bias is not None:
            bias = arrays.adopt("bias", bias)
            if bias.shape != shape:
                raise ValueError(f"bias must have shape {shape}, not {bias.shape}")
            if bias.dtype.name != dtype:
                raise TypeError(f"bias has dtype {bias.dtype}, but weight has {dtype}")
            if arrays.device_of(bias) != device:
                raise ValueError(f"bias is on {arrays.device_of(bias)}, but weight is on {device}")
            bias = arrays.dense_copy(bias)
        self._weights = Weights(
            self._operator, self._options, arrays.dense_copy(weight), bias, owned=True
        )


def _exposed(array: Array) -> Array:
    """Return weights so that a write, which the packed copies would miss, cannot reach them."""
    if type(array) is not ndarray:
        return array if array is None else arrays.dense_copy(array)
    view = array.view()
    view.flags.writeable = False
    return view


class Linear(Layer):
    """`linear` with fixed weights of shape (out_features, in_features)."""

    _operator = "linear"

    def __init__(
        self, weight: Array, bias: Array = None, *, activation: ActivationSpec = None
    ) -> None:
        super().__init__(weight, bias, activation)

    def _outputs(self, weight: Dims) -> int:
        return dense.out_features(weight)


class _Filtering(Layer):
    _operator = "convolution"
    _spatial: ClassVar[int]

    def _outputs(self, weight: Dims) -> int:
        return read_filter(weight, *self._options[0]).out_channels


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
        super().__init__(
            weight, bias, activation, (self._spatial, stride, padding, dilation, groups, None)
        )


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
        geometry = self._spatial, stride, padding, dilation, groups, output_padding or 0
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

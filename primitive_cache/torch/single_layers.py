"""One PyTorch layer on our operators, for calls that no plan answers."""

from __future__ import annotations

from collections import deque
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from primitive_cache.backends.protocol import Packed, Packing
from primitive_cache.dispatch import arrays, call, checks
from primitive_cache.dispatch.weights import LayerOptions, Weights
from primitive_cache.errors import InputError, RefusalError, UnsupportedError
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.key import ConvolutionOptions, Geometry, LinearOptions
from primitive_cache.ir.precision import for_filter, for_linear
from primitive_cache.torch import eligibility, internals, signal_pieces, stored
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.threads import follow_thread_count
from primitive_cache.torch.stand_in import StandIn
from primitive_cache.torch.weights import store, tracker
from primitive_cache.torch.weights.arrays import as_array, share

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d
_REMEMBERED_SHAPES, _RETURNS = 64, 4


def _is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch's 2-d convolution would take this as a wish for channels-last."""
    return (
        tensor.dim() == 4
        and tensor.stride(1) <= tensor.stride(3)
        and internals.suggest_memory_format(tensor) is torch.channels_last
    )


class _StoredWeights(Weights):
    """Takes its packed copies from the store, where a graph may have made them already."""

    def __init__(self, options: LayerOptions, weight: Any, bias: Any, recipe: Recipe) -> None:
        self._recipe = recipe
        super().__init__(options, weight, bias, owned=False)

    def make(self, packing: Packing) -> Packed:
        return store.find(self._recipe, packing, lambda: self.weight)


class _State(NamedTuple):
    #: Where the layer's code lies, and what `_stamp` gave.
    code: list[tuple[Any, str]]
    stamp: list[Any]
    watches: list[tracker.Watch]
    weights: Weights
    #: The same, but asking for a row-major result.
    row_major: Weights
    is_channels_last: bool
    #: The names of the watches' tensors.
    names: list[str]


def _geometry(module: Any) -> Geometry:
    padding = module.padding if module.padding_mode == "zeros" else 0
    extra = module.output_padding if isinstance(module, _TRANSPOSED) else None
    spatial = 1 if isinstance(module, nn.Conv1d | nn.ConvTranspose1d) else 2
    return Geometry(spatial, module.stride, padding, module.dilation, module.groups, extra)


def _stamp(module: Any, tensors: list[Tensor], code: list[tuple[Any, str]]) -> list[Any]:
    """Return all that the answer depends on, but for the input and the weights' values."""
    stamp: list[Any] = [type(module), *starmap(getattr, code)]
    stamp += [name in vars(module) for _, name in code[1:-1]]
    stamp += [(id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride()) for t in tensors]
    if isinstance(module, _CONVOLUTIONS):
        stamp.append(checks.plain(_geometry(module)))
    elif not isinstance(module, nn.Linear):
        stamp.append(module.nf)
    return stamp


@stored.restores("layer")
class LayerForward(StandIn):
    """Reads the module's parameters at each call, and packs them again when they have changed."""

    __slots__ = ("_keeper", "_shapes", "_state")
    form = "layer"

    def __init__(self, module: nn.Module, report: Report, name: str) -> None:
        super().__init__(module, report, name)
        self._state: _State | None = None
        self._keeper = ""
        self._shapes: deque[torch.Size] = deque(maxlen=_REMEMBERED_SHAPES)

    def drop(self, watch: tracker.Watch) -> None:
        self._state = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling():
            return type(module).forward(module, *args, **kwargs)
        self.remember(module)
        is_refused = False
        if not (reason := eligibility.interference()):
            try:
                result = self._run(module, args, kwargs)
            except RefusalError as refusal:
                reason = str(refusal), None
            else:
                self.report.layer_calls += 1
                self._note(module, "")
                return result
            is_refused = reason[0] != eligibility.GRADIENTS[0]
            if not is_refused and not module.training:
                reason = eligibility.GRADIENTS
        if torch.is_grad_enabled():
            tracker.expect_training(module.parameters())
        result = type(module).forward(module, *args, **kwargs)  # A bad call raises here.
        if is_refused:
            self._note(module, type(module).__name__)
        self.report.fell_back(*reason)
        return result

    def _note(self, module: nn.Module, keeper: str) -> None:
        if keeper != self._keeper:
            self._keeper = keeper
            for name, weight in module.named_parameters(self.name):
                if weight.ndim > 1:
                    self.report.saw(name, weight.numel(), keeper, is_final=True)

    def _run(self, module: Any, args: Any, kwargs: Any) -> Tensor:
        """Return the result, in the layout that PyTorch's would have."""
        if len(args) != 1 or kwargs:
            raise RefusalError("a layer got further arguments")
        (x,), tensors = args, eligibility.sources(module)
        if tensors is None or eligibility.has_hooks(module):
            raise RefusalError("a layer has hooks or a parametrization")
        tensors = [tensor for tensor in tensors if tensor is not None]
        if not all(map(eligibility.is_plain, (x, *tensors))):
            raise RefusalError("a layer's tensors are not plain float32 on the CPU")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *tensors)):
            raise RefusalError(eligibility.GRADIENTS[0])
        state = self._state
        if not (
            state
            and state.stamp == _stamp(module, tensors, state.code)
            and all(map(tracker.Watch.is_current, state.watches, tensors))
        ):
            state = self._load(module, tensors)
        for name, watch in zip(state.names, state.watches, strict=True):
            if watch.is_compared or self.report.compared:
                self.report.compares(name, watch.is_compared)
        weights = state.weights
        if isinstance(module, _CONVOLUTIONS):
            if module.padding_mode != "zeros":
                if (margins := getattr(module, "_reversed_padding_repeated_twice", None)) is None:
                    raise RefusalError("this PyTorch pads a convolution's input in another way")
                x = functional.pad(x, margins, module.padding_mode)
            maps = x[None] if x.dim() == 3 == weights.weight.ndim - 1 else x
            if not (state.is_channels_last or _is_channels_last(maps)):
                weights = state.row_major
        follow_thread_count()

        def run(x: Tensor) -> Tensor:
            return torch.from_numpy(call.run_layer(weights, share(x)))

        try:
            if weights.weight.ndim == 3 and x.dim() in (2, 3) and self._needs_pieces(x):
                return signal_pieces.by_pieces(module, run, x)
            return run(x)
        except (InputError, UnsupportedError, BufferError) as error:
            # PyTorch either can do it, or raises the error that its users expect.
            raise RefusalError(f"a layer refuses its input ({error})") from None

    def _needs_pieces(self, signal: Tensor) -> bool:
        """A short one whose shape keeps coming back gets a primitive of its own."""
        is_new = self._shapes.count(signal.shape) < min(len(self._shapes), _RETURNS)
        self._shapes.append(signal.shape)
        return is_new or signal.numel() > 2 * signal_pieces.LONG

    @torch.no_grad()
    def _load(self, module: Any, tensors: list[Tensor]) -> _State:
        if (code := eligibility.code_of(module)) is None:
            raise RefusalError("a layer's class, methods or kernel were replaced")
        is_convolution = isinstance(module, _CONVOLUTIONS)
        is_gpt2 = not is_convolution and not isinstance(module, nn.Linear)
        if not all(t.numel() and t.untyped_storage().nbytes() for t in tensors):
            raise RefusalError("a layer's weights are empty")
        if is_gpt2 and tensors[0].shape[1:] != (module.nf,):
            raise RefusalError("a layer's weights do not have its width")
        stamp, watches = _stamp(module, tensors, code), list(map(tracker.watch, tensors))
        self._state = None  # The old copy goes before the new one is made.
        hook = eligibility.weight_norm_hook(module)
        weight = hook.compute_weight(module) if hook else module.weight
        is_given = weight is tensors[0]
        array = watches[0].array if is_given else share(weight.detach())
        recipe = Recipe(as_array, (watches[0],))
        if is_gpt2:  # It stores (inputs, outputs).
            array, recipe = array.T, Recipe(np.transpose, (recipe,))
        is_dense = array.transpose(np.argsort(array.strides)).flags.f_contiguous
        bias = None if module.bias is None else arrays.dense_copy(watches[-1].array)
        options: LayerOptions
        if is_convolution:
            precision = for_filter(self.report.precision, array.shape, module.groups)
            options = ConvolutionOptions(stamp[-1], packed=True, precision=precision)
        else:
            precision = for_linear(self.report.precision, array.shape) if array.ndim == 2 else None
            options = LinearOptions(packed=True, precision=precision)
        if is_given and is_dense:
            weights: Weights = _StoredWeights(options, array, bias, recipe)
        else:
            weights = Weights(options, array if is_dense else arrays.dense_copy(array), bias, True)
        row_major = weights.with_options(row_major=True) if is_convolution else weights
        names = {id(tensor): name for name, tensor in module.named_parameters(self.name)}
        self.report.multiplies(names[id(tensors[0])], precision)
        for watch in watches:
            watch.users.add(self)
        state = _State(
            code,
            stamp,
            watches,
            weights,
            row_major,
            _is_channels_last(weight),
            [names[id(t)] for t in tensors],
        )
        self._state = state
        return state

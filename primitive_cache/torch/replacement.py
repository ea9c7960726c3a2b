"""One PyTorch layer on our operators, for calls that no plan answers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.nn.utils import parametrizations

from primitive_cache.backends.onednn.binding import library
from primitive_cache.dispatch import arrays, call, checks
from primitive_cache.dispatch.weights import Weights
from primitive_cache.errors import RefusalError, UnsupportedError
from primitive_cache.ir.key import ConvolutionOptions, LinearOptions
from primitive_cache.torch import freezing, guards, training
from primitive_cache.torch.report import Report
from primitive_cache.torch.sharing import share

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
_GPT2_LINEAR = "transformers.pytorch_utils", "Conv1D"
_METHODS = "forward", "_conv_forward", "_output_padding"
_HOMES = nn.Linear.__module__, nn.Conv2d.__module__, _GPT2_LINEAR[0]


def base_class(module: nn.Module) -> Any:
    """Return the class that we can stand in for, of which `module` is an instance, or None."""
    for kind in type(module).__mro__:
        if (
            kind is nn.Linear
            or kind in _CONVOLUTIONS
            or (kind.__module__, kind.__name__) == _GPT2_LINEAR
        ):
            return kind
    return None


def sources(module: Any) -> list[Any] | None:
    """Return the tensors that weight and bias are made of, or None if that is not known."""
    own = module._parameters
    if "bias" not in own:
        return None
    if "weight" in own:
        return [own["weight"], own["bias"]]
    if guards.weight_norm_hook(module):
        return [own.get("weight_g"), own.get("weight_v"), own["bias"]]
    chain = dict(module._modules.get("parametrizations", {}).items()).get("weight", ())
    if [type(link) for link in chain] == [parametrizations._WeightNorm]:
        return [chain.original0, chain.original1, own["bias"]]
    return None


def _has_own_code(module: nn.Module) -> bool:
    """Whether a subclass or a patch has replaced a method that we stand in for."""
    base, kind = base_class(module), type(module)
    for name in _METHODS:
        method = getattr(kind, name, None)
        if method is not getattr(base, name, None) or (name != "forward" and name in vars(module)):
            return True
        # `functools.wraps` would copy `__module__`.
        if method and getattr(method, "__globals__", {}).get("__name__") not in _HOMES:
            return True
    return False


def obstacle(module: nn.Module) -> str | None:
    """Return why a layer of a supported class must stay with PyTorch, if it must."""
    if _has_own_code(module):
        return "its class has its own forward"
    if "forward" in vars(module):
        return "its forward was replaced"
    if guards.has_hooks(module):
        return "it has hooks"
    if (tensors := sources(module)) is None:
        return "its weight or bias has an unknown parametrization"
    for tensor in tensors:
        if tensor is not None and not guards.is_plain(tensor):
            return (
                f"its weights are not plain float32 on the CPU ({tensor.dtype} on {tensor.device})"
            )
        if tensor is not None and tensor.is_inference():
            return "its weights were made in inference mode, where PyTorch counts no updates"
    return None


def is_channels_last(tensor: Any) -> bool:
    """Whether PyTorch's 2-d convolution would take this as a wish for channels-last."""
    return (
        isinstance(tensor, Tensor)
        and tensor.dim() == 4
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.stride(1) <= tensor.stride(3)
        and suggest_memory_format(tensor) is torch.channels_last
    )


class _State(NamedTuple):
    stamp: list[Any]
    #: Holding the storages keeps their addresses, which are in the stamp, from being reused.
    held: list[Tensor]
    watch: training.Watch
    weights: Weights
    #: The same, but asking for a row-major result.
    row_major: Weights
    weight_is_channels_last: bool


class Kernel:
    """Reads the module's parameters at each call, and packs them again when they have changed."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.is_convolution = isinstance(module, _CONVOLUTIONS)
        self._state: _State | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}

    def forget(self) -> None:
        self._state = None

    def expect_training(self) -> None:
        """Drop every packed copy, in any kernel, of those of our tensors that need gradients."""
        tensors = sources(self.module) or ()
        if trained := [t for t in tensors if isinstance(t, Tensor) and t.requires_grad]:
            training.expire(trained)
            self.forget()

    def keeps_channels_last(self, input_is_channels_last: bool) -> bool:
        """Whether eager PyTorch would give this layer's result channels-last."""
        if not self.is_convolution or len(self.module.kernel_size) != 2:
            return False
        state = self._state
        return input_is_channels_last or (
            state.weight_is_channels_last if state else is_channels_last(self.module.weight)
        )

    def run(self, x: Any) -> Tensor:
        """Return the result, in the layout that PyTorch's would have."""
        module, tensors = self.module, sources(self.module)
        if tensors is None or guards.has_hooks(module):
            raise RefusalError("a layer has hooks or a parametrization")
        tensors = [tensor for tensor in tensors if tensor is not None]
        if not all(map(guards.is_plain, (x, *tensors))):
            raise RefusalError("a layer's tensors are not plain float32 on the CPU")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *tensors)):
            raise RefusalError(guards.GRADIENTS[0])
        if any(map(Tensor.is_inference, tensors)) or not all(map(Tensor.numel, tensors)):
            raise RefusalError("a layer's weights are empty, or were made in inference mode")
        if self.is_convolution and module.padding_mode != "zeros":
            x = functional.pad(x, module._reversed_padding_repeated_twice, module.padding_mode)
        state = self._current(tensors)
        weights, copies = state.weights, len(state.weights.packed)
        if self.is_convolution and not self.keeps_channels_last(
            is_channels_last(x[None] if x.dim() == 3 else x)
        ):
            weights = state.row_major
        follow_thread_count()
        try:
            result = call.run_layer(weights, share(x))
        except (ValueError, UnsupportedError, BufferError) as error:
            # PyTorch either can do it, or raises the error that its users expect.
            raise RefusalError(f"a layer refuses its input ({error})") from None
        if len(weights.packed) != copies:
            freezing.releaser(tensors[0])()
        return torch.from_numpy(result)

    def _current(self, tensors: list[Tensor]) -> _State:
        module = self.module
        stamp: list[Any] = [(id(t), t._version, t.data_ptr(), t.shape, t.stride()) for t in tensors]
        stamp += type(module), type(module).forward
        if self.is_convolution:
            helper = "_output_padding" if module.transposed else "_conv_forward"
            stamp.append(getattr(module, helper, None))
            padding = module.padding if module.padding_mode == "zeros" else 0
            extra = module.output_padding if module.transposed else None
            stamp.append(
                (
                    len(module.kernel_size),
                    module.stride,
                    padding,
                    module.dilation,
                    module.groups,
                    extra,
                )
            )
        state = self._state
        if state is None or state.stamp != stamp or state.watch.now != state.watch.then:
            del state
            self._state = None  # Free the old copy before the new one is made.
            self._state = state = self._load(stamp, tensors)
        return state

    @torch.no_grad()
    def _load(self, stamp: list[Any], tensors: list[Tensor]) -> _State:
        if _has_own_code(self.module):
            raise RefusalError("a layer's class or methods were replaced")
        module, watch = self.module, training.Watch(tensors)
        hook = guards.weight_norm_hook(module)
        weight, bias = hook.compute_weight(module) if hook else module.weight, module.bias
        was_channels_last = is_channels_last(weight)
        owned = "weight" not in module._parameters
        if not self.is_convolution and not isinstance(module, nn.Linear):
            weight = weight.T  # GPT-2 stores (in, out).
        options = (
            ConvolutionOptions(checks.plain(stamp[-1]), packed=True)
            if self.is_convolution
            else LinearOptions(packed=True)
        )
        array = share(weight.detach())  # `swap_tensors` refuses a parameter that we refer to.
        if not array.transpose(np.argsort(array.strides)).flags.f_contiguous:
            array, owned = arrays.dense_copy(array), True
        bias = None if bias is None else arrays.dense_copy(share(bias))
        weights = Weights(options, array, bias, owned)
        row_major = weights.for_row_major_results()
        held = [*tensors, *(tensor.detach() for tensor in tensors)]
        return _State(stamp, held, watch, weights, row_major, was_channels_last)


def follow_thread_count() -> None:
    # Asking also makes PyTorch apply its setting to a new thread. The two differ only where
    # PyTorch and oneDNN have an OpenMP runtime each.
    lib = library.load()
    if (count := torch.get_num_threads()) != lib.team_size() and lib.openmp:
        lib.openmp.set_threads(count)


class LayerForward:
    """Stands in for a layer's `forward`, as an attribute of the instance."""

    __name__ = "forward"
    report = Report()  # For one that was saved in the first form.

    def __init__(self, module: nn.Module, report: Report) -> None:
        self.module = module
        self.kernel = Kernel(module)
        self.report = report

    @property
    def __code__(self) -> Any:
        """`torch.export` asks for this."""
        return type(self.module).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling():
            return type(module).forward(module, *args, **kwargs)
        reason: tuple[str, str | None] = "a layer got further arguments", None
        if not guards.is_eager():
            reason = guards.interference()
        elif len(args) == 1 and not kwargs:
            try:
                result = self.kernel.run(args[0])
            except RefusalError as refusal:
                is_curable = str(refusal) == guards.GRADIENTS[0] and not module.training
                reason = guards.GRADIENTS if is_curable else (str(refusal), None)
            else:
                self.report.layer_calls += 1
                return result
        if torch.is_grad_enabled():
            self.kernel.expect_training()
        result = type(module).forward(module, *args, **kwargs)
        self.report.fell_back(*reason)
        return result

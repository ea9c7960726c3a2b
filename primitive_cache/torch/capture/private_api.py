"""Each private name that a capture needs, with its reason.

They are resolved anew for each capture. If one is missing, nothing is captured.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from primitive_cache.errors import UnsupportedError
from primitive_cache.torch import internals

#: Older releases have other guards and settings, and get single layers.
OLDEST, NEWEST_TESTED = (2, 13), (2, 16)

_DYNAMOS_SETTINGS = {
    # Otherwise a hook that is added later would be ignored.
    "skip_nnmodule_hook_guards": False,
    # Otherwise a weight's new shape or strides would be ignored.
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Otherwise `swap_tensors` would refuse a weight that a capture has seen.
    "invalidate_compile_context_weakrefs": True,
    # Guards on sizes must be Python, and need no compiler.
    "enable_cpp_symbolic_shape_guards": False,
    # Plans take a float, such as a norm's eps, as a constant.
    "specialize_float": True,
    # Otherwise a `forward` that calls an LSTM or a GRU would not be captured.
    "allow_rnn": True,
    # Dynamo would run NumPy's functions as PyTorch's, which have other dtypes and ties.
    "trace_numpy": False,
    # Dynamo would run the model in the middle of a failed capture.
    "suppress_errors": False,
    # It would mark each call for the profiler, and collect garbage before we have let go of it.
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
}


class Patch(NamedTuple):
    """Where a function lies that `settings.py` wraps."""

    home: Any
    name: str


class Dynamo(NamedTuple):
    #: Each configuration, with the values that a capture needs.
    settings: list[tuple[Any, dict[str, Any]]]
    run_only: Callable[..., Any]
    tracer: Callable[[], Any]
    guard_builder: type
    guard_source: Callable[[Any], Any]
    as_inference: Callable[[], Any]
    size_source: Callable[[Any, int], Any]
    compute_example: Patch
    select_convolution: Patch
    make_sizes: Patch
    draw_example: Patch
    search_list: Patch | None
    mark_compiling: Patch | None


def version() -> tuple[int, ...]:
    return tuple(int(number) for number in str(torch.__version__).split(".")[:2])


def is_marked_static(value: Any) -> bool:
    """Dynamo marks the tensors that modules hold, and a backend has no other way to know them."""
    return hasattr(value, "_dynamo_static_input_type")


def count_graphs() -> int:
    """Return how many this process has captured for any backend. Only the benchmarks ask."""
    return int(_resolved("torch._dynamo.utils:counters")["stats"]["unique_graphs"])


def _resolved(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise UnsupportedError(f"it lacks {path.replace(':', '.')}") from None


def _patch(home: str, name: str) -> Patch:
    _resolved(f"{home}{'.' if ':' in home else ':'}{name}")
    return Patch(_resolved(home), name)


def _settings(path: str, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    for name in values:
        _resolved(f"{path}:{name}")
    return _resolved(path), values


def load() -> Dynamo:
    """Import Dynamo, or raise `UnsupportedError` with the name that this PyTorch lacks."""
    if internals.missing:
        raise UnsupportedError(f"it lacks {internals.missing[0]}")
    _resolved("torch:Tensor.const_data_ptr")
    # A symbol that we add needs a source, from which its guards read it.
    source = _resolved("torch._dynamo.source:TensorPropertySource")
    size = _resolved("torch._dynamo.source:TensorProperty.SIZE")
    return Dynamo(
        settings=[
            _settings("torch._dynamo.config", _DYNAMOS_SETTINGS),
            # Sizes that happen to be equal, as in a square image, need not stay so.
            _settings("torch.fx.experimental._config", {"use_duck_shape": False}),
        ],
        # It compiles nothing, and ends a context such as autocast that an error has left open.
        run_only=_resolved("torch._dynamo:run"),
        # It knows the functions that a graph was traced from, and what its guards are built of.
        tracer=_resolved("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"),
        # With these two, guards are built again without a capture.
        guard_builder=_resolved("torch._dynamo.guards:CheckFunctionManager"),
        guard_source=_resolved("torch._dynamo.output_graph:OutputGraphCommon"),
        # Within it, guards see no difference between `no_grad`, `inference_mode` and their tensors.
        as_inference=_resolved("torch._C:_AutoDispatchBelowADInplaceOrView"),
        size_source=lambda tensor, axis: source(tensor, size, axis),
        # Every node passes here, where wrong strides can be corrected before the next is traced.
        compute_example=_patch("torch._dynamo.utils", "_get_fake_value_impl"),
        # It compares sizes with thresholds, each of which would cost a capture.
        select_convolution=_patch("torch._C", "_select_conv_backend"),
        # It takes a size of 1 for a constant, so a batch or a cache of one would cost a capture.
        make_sizes=_patch(
            "torch.fx.experimental.symbolic_shapes:ShapeEnv", "_produce_dyn_sizes_from_int_tuple"
        ),
        # It draws an example from the program's own generator, which then skips that number.
        draw_example=_patch("torch._dynamo.variables.user_defined", "call_random_fn"),
        # Before 2.14 it finds no number among varying sizes, as in `5 in x.shape`.
        search_list=(
            _patch("torch._dynamo.variables.lists", "iter_contains")
            if version() < (2, 14)
            else None
        ),
        # Before 2.16 it makes `is_compiling()` true in all threads, which then take other branches.
        mark_compiling=(
            _patch("torch.compiler", "_compile_session_context") if version() < (2, 16) else None
        ),
    )

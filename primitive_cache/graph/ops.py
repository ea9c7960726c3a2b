"""What each operation of a graph is: its operands, its options, and what it does to NaN."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from primitive_cache.ir.activations import Activation
from primitive_cache.ir.key import Geometry
from primitive_cache.ir.tensors import Dims

#: A number, or the name of one that comes with each call: "#0", "#1" and so on.
Named = Any
FLOATS, INTEGERS = ("float32", "bfloat16"), ("int32", "int64")


class Operand(NamedTuple):
    name: str
    dtypes: tuple[str, ...] = FLOATS
    is_optional: bool = False
    #: Whether it must be a weight, which a plan may read in a layout of its kernel's.
    is_packed: bool = False
    #: Whether it must be an input, which the operation changes and no other reads.
    is_written: bool = False


class Growth(Enum):
    """How the magnitude of a result is bounded by those of the operands."""

    UNKNOWN = auto()
    NONE = auto()
    SATURATING = auto()
    CLAMPED = auto()
    SCALED = auto()  # By its parameters.
    ADDED = auto()
    SUMMED = auto()
    MULTIPLIED = auto()
    CONTRACTED = auto()


class Nan(Enum):
    #: It may turn NaN into a number, so none may reach it.
    LOSES = auto()
    #: For an infinity it may give a number where PyTorch gives NaN, or the reverse.
    UNSURE = auto()
    KEEPS = auto()


class Function(NamedTuple):
    """An elementwise function, which a "unary" or "binary" node or a product's activation names."""

    growth: Growth = Growth.UNKNOWN
    nan: Nan = Nan.LOSES
    #: Whether it costs less within a product's kernel than in a pass of its own.
    is_fused: bool = False
    #: Whether the host's kernel computes it, since oneDNN's is slower or differs at the extremes.
    is_hosted: bool = False


_PLAIN = Function(Growth.NONE, Nan.KEEPS, is_fused=True)
FUNCTIONS = {
    "relu": Function(Growth.NONE, is_fused=True),
    "leaky_relu": Function(Growth.SCALED, Nan.KEEPS, is_fused=True),
    "elu": Function(Growth.SCALED, Nan.KEEPS, is_hosted=True),
    "gelu": Function(Growth.NONE, Nan.UNSURE, is_fused=True),
    **dict.fromkeys(("gelu_tanh", "silu", "swish", "hardswish"), _PLAIN),
    **dict.fromkeys(("sigmoid", "tanh"), Function(Growth.SATURATING, Nan.KEEPS, is_fused=True)),
    "hardsigmoid": Function(Growth.SATURATING, is_fused=True),
    "clamp": Function(Growth.CLAMPED, is_fused=True),
    "affine": Function(Growth.SCALED, Nan.KEEPS),
    "abs": Function(Growth.NONE, Nan.KEEPS),
    "square": Function(Growth.MULTIPLIED, Nan.KEEPS),
    **dict.fromkeys(
        ("power", "exp", "log", "softplus", "mish", "erf", "sin", "cos"),
        Function(nan=Nan.KEEPS, is_hosted=True),
    ),
    **dict.fromkeys(("add", "sub"), Function(Growth.ADDED, Nan.KEEPS)),
    "mul": Function(Growth.MULTIPLIED, Nan.KEEPS),
    "div": Function(nan=Nan.KEEPS),
    **dict.fromkeys(("maximum", "minimum"), Function(Growth.NONE, Nan.KEEPS, is_hosted=True)),
}


class Nothing(NamedTuple):
    """The options of an operation that has none."""


class Weight(NamedTuple):
    shape: Dims
    dtype: str
    #: Whether Winograd's method must leave this filter alone.
    is_direct: bool = False


class Axes(NamedTuple):
    """A permutation, or a result's axes from outermost to innermost."""

    order: Dims


class Shape(NamedTuple):
    shape: tuple[Named, ...]


class Slice(NamedTuple):
    axis: int
    start: Named
    stop: Named
    step: Named


class Select(NamedTuple):
    axis: int
    position: Named


class Linear(NamedTuple):
    activation: Activation | None = None
    #: That of its products, if it is lower than its tensors' float32.
    precision: str | None = None


class Convolution(NamedTuple):
    geometry: Geometry
    activation: Activation | None = None
    #: By how much the padding after each axis exceeds that before it.
    lopsided: Dims | None = None
    precision: str | None = None


class Attention(NamedTuple):
    is_causal: bool
    scale: float | None
    enable_gqa: bool


class RaggedAttention(NamedTuple):
    scale: float | None
    #: No sequence has more keys.
    longest: Named


class Positions(NamedTuple):
    """The axes of a batch and of its tokens, in a tensor of some rank. A batch of one has none."""

    rank: int
    batch: int | None
    token: int


class Binary(NamedTuple):
    name: str


class Cast(NamedTuple):
    dtype: str


class Cat(NamedTuple):
    axis: int


class Pad(NamedTuple):
    #: What comes before and after each axis, from the last one on.
    widths: tuple[Named, ...]
    mode: str
    value: float


class Update(NamedTuple):
    axis: int
    start: Named


class Recurrence(NamedTuple):
    kind: str
    directions: int


class Form(NamedTuple):
    """That of a result of the host's."""

    shape: tuple[Named, ...]
    dtype: str
    #: Its axes from outermost to innermost, or else the operand whose layout it takes.
    order: Dims | int


class Call(NamedTuple):
    results: tuple[Form, ...]


class Result(NamedTuple):
    position: int


class Softmax(NamedTuple):
    axis: int
    is_log: bool


class RowNorm(NamedTuple):
    shape: Dims
    eps: float | None


class GroupNorm(NamedTuple):
    groups: int
    eps: float


class BatchNorm(NamedTuple):
    eps: float


class Reduce(NamedTuple):
    kind: str
    axes: Dims
    keeps_axes: bool


class MaxPool(NamedTuple):
    spatial: int
    kernel: Dims
    stride: Dims
    padding: Dims
    dilation: Dims
    ceil_mode: bool


class AveragePool(NamedTuple):
    spatial: int
    kernel: Dims
    stride: Dims
    padding: Dims
    ceil_mode: bool
    counts_padding: bool
    divisor: int | None


class AdaptivePool(NamedTuple):
    spatial: int
    sizes: Dims


class Operation(NamedTuple):
    """`planner/` has a function for each. An operation is taken to lose NaN unless it says so."""

    operands: tuple[Operand, ...]
    options: Any = Nothing
    growth: Growth = Growth.UNKNOWN
    nan: Nan = Nan.LOSES
    #: Whether the last operand may come any number of times.
    is_variadic: bool = False
    #: Whether its options may name sizes.
    names_sizes: bool = False
    #: Whether it gives several values, each of which a "result" node picks.
    has_results: bool = False
    #: Whether it runs, and keeps its place in the order, even if nothing reads it.
    has_effect: bool = False

    def operand(self, position: int) -> Operand:
        return self.operands[min(position, len(self.operands) - 1)]


def _optional(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, is_optional=True) for name in names)


def _indices(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, INTEGERS) for name in names)


def _view(options: Any) -> Operation:
    return Operation(_X, options, Growth.NONE, Nan.KEEPS, names_sizes=True)


_X, _TWO = (Operand("input"),), (Operand("input"), Operand("other"))
_PRODUCT = *_X, Operand("weight", is_packed=True), *_optional("bias", "residual")
_AFFINE = *_X, *_optional("weight", "bias")
OPERATIONS = {
    "input": Operation((), nan=Nan.KEEPS, has_effect=True),
    "weight": Operation((), Weight, nan=Nan.KEEPS),
    "output": Operation(_X, Axes, nan=Nan.KEEPS, has_effect=True),
    "result": Operation(_X, Result, nan=Nan.KEEPS),
    # The host runs its next few nodes: see `host.Host`.
    "call": Operation(
        _optional("operand"),
        Call,
        nan=Nan.KEEPS,
        is_variadic=True,
        names_sizes=True,
        has_results=True,
        has_effect=True,
    ),
    "reshape": _view(Shape),
    "expand": _view(Shape),
    "permute": _view(Axes),
    "slice": _view(Slice),
    "select": _view(Select),
    # The function that these name says the rest.
    "linear": Operation(_PRODUCT, Linear, Growth.NONE, Nan.KEEPS),
    "convolution": Operation(_PRODUCT, Convolution, Growth.NONE, Nan.KEEPS),
    "unary": Operation(_X, Activation),
    "binary": Operation(_TWO, Binary),
    "matmul": Operation(_TWO, Nothing, Growth.CONTRACTED, Nan.KEEPS),
    "attention": Operation(
        (*map(Operand, ("query", "key", "value")), *_optional("mask")), Attention, nan=Nan.UNSURE
    ),
    # These three take the inputs that `passes/unpadding.py` describes.
    "unpad": Operation(
        (Operand("input", (*FLOATS, *INTEGERS)), *_indices("kept", "places")),
        Positions,
        Growth.NONE,
        Nan.KEEPS,
    ),
    "repad": Operation((*_X, *_indices("places")), Positions, Growth.NONE, Nan.KEEPS),
    "ragged_attention": Operation(
        (*map(Operand, ("query", "key", "value")), *_indices("counts")),
        RaggedAttention,
        nan=Nan.UNSURE,
        names_sizes=True,
    ),
    "cast": Operation(_X, Cast, Growth.NONE, Nan.KEEPS),
    "cat": Operation(_X, Cat, Growth.NONE, Nan.KEEPS, is_variadic=True),
    "pad": Operation(_X, Pad, nan=Nan.KEEPS, names_sizes=True),
    "embedding": Operation((Operand("table"), *_indices("indices")), nan=Nan.KEEPS),
    "update": Operation(
        (Operand("target", is_written=True), Operand("source")),
        Update,
        nan=Nan.KEEPS,
        names_sizes=True,
        has_effect=True,
    ),
    # It has a matrix for each direction of each layer. It gives its output, and then the states.
    "recurrence": Operation(
        (*_X, Operand("hidden"), *_optional("cell"), Operand("weight", is_packed=True)),
        Recurrence,
        is_variadic=True,
        has_results=True,
    ),
    "softmax": Operation(_X, Softmax, nan=Nan.KEEPS),
    "layer_norm": Operation(_AFFINE, RowNorm, nan=Nan.KEEPS),
    "rms_norm": Operation(_AFFINE[:2], RowNorm, nan=Nan.KEEPS),
    "group_norm": Operation(_AFFINE, GroupNorm, nan=Nan.KEEPS),
    "batch_norm": Operation(
        (*_X, Operand("mean"), Operand("variance"), *_AFFINE[1:]),
        BatchNorm,
        nan=Nan.KEEPS,
    ),
    "reduce": Operation(_X, Reduce, Growth.SUMMED, Nan.KEEPS),
    "max_pool": Operation(_X, MaxPool, Growth.NONE),
    "avg_pool": Operation(_X, AveragePool, Growth.SUMMED, Nan.KEEPS),
    "adaptive_avg_pool": Operation(_X, AdaptivePool, Growth.SUMMED, Nan.KEEPS),
}
VIEWS = "reshape", "expand", "permute", "slice", "select"
PRODUCTS = "linear", "convolution"


def options_of(op: str, given: tuple[Any, ...]) -> Any:
    """Return options in their operation's own type."""
    options = OPERATIONS[op].options(*given)
    if op == "convolution":
        options = options._replace(geometry=Geometry(*options.geometry))
    if op == "call":
        options = Call(tuple(Form(*form) for form in options.results))
    if op in PRODUCTS and options.activation is not None:
        options = options._replace(activation=Activation(*options.activation))
    return options

"""Choose how a convolution runs: by Winograd's method, on blocks of channels, or channels-last."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.backend import compile_exact
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.backends.onednn.tiled import compile_tile
from primitive_cache.dispatch import checks
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.graph import ops
from primitive_cache.graph.analysis.winograd import patches_of
from primitive_cache.graph.ir import lopsided
from primitive_cache.graph.planner import binder, patches
from primitive_cache.graph.planner.binder import WORKSPACE, Binder
from primitive_cache.graph.planner.layouts import Value, described_copy
from primitive_cache.graph.planner.pointwise import activation_of
from primitive_cache.graph.planner.sizes import hint_of, varies
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir import tiles
from primitive_cache.ir.tensors import Dims, Tensor, channels_last
from primitive_cache.ir.windows import reaches, tighten
from primitive_cache.ir.winograd import SHARE_OF_TIME
from primitive_cache.ops.convolution import Filter, read_filter

_STEPS = 4
_LONGEST_TILE = 4096  # A kernel's tables grow with its row.


def _result(form: Filter, src: Tensor) -> Tensor:
    """The rule would guard each size's remainder by each stride, so it waits for the true sizes."""
    w, maps = form.window, checks.batched("input", src, len(form.window.kernel))
    axes = list(zip(maps.shape[2:], reaches(w), w.stride, w.before, w.after, strict=True))
    if form.output_padding is None:
        sizes = [(n + before + after - reach) // step + 1 for n, reach, step, before, after in axes]
    else:
        sizes = [
            (n - 1) * step + reach - before - after + extra
            for (n, reach, step, before, after), extra in zip(
                axes, form.output_padding, strict=True
            )
        ]
    if any(size < 1 for size in sizes):
        raise InputError("a filter is larger than its input")
    if maps.shape[1] != form.in_channels:
        raise InputError(f"a filter for {form.in_channels} channels got {maps.shape[1]}")
    return src.like((maps.shape[0], form.out_channels, *sizes)[maps.ndim - src.ndim :])


def _described(options: tuple[ops.Convolution, bool], dst: Tensor, *inputs: Any) -> ds.Convolution:
    """The second option says whether it may take one of the fast kernels that leak."""
    (o, may_leak), (src, weight, bias, residual) = options, inputs
    form = read_filter(weight.shape, o.geometry)
    asked, is_transposed = lopsided(form.window, o), form.output_padding is not None
    missing = len(asked.kernel) + 2 - src.ndim
    dst, src, residual = (t and t.insert(0, missing) for t in (dst, src, residual))
    wide, narrow = (dst, src) if is_transposed else (src, dst)
    window = tighten(asked, wide.shape[2:], narrow.shape[2:])
    epilogue = ds.Epilogue(bias, residual, o.activation and activation_of(o.activation))
    fields = dst, src, weight, window, form.groups, epilogue, is_transposed
    return ds.Convolution(*fields, True, asked if may_leak else None, o.precision)


def _described_in_blocks(options: Any, dst: Tensor, *inputs: Any) -> ds.Descriptor:
    o, lanes, is_added = options
    plain = _described((o, False), dst, *inputs, dst if is_added else None)
    return ds.BlockedConvolution(dst, plain, lanes)


def _work(tensors: Any) -> float:
    weight, dst = tensors[1], tensors[-1]
    return costs.of_products(weight.size * (dst.size // weight.shape[0]))


def _exactly(b: Binder, describe: Any, options: Any, *tensors: Any) -> list[Piece]:
    """Unless the plan is exact, large maps run one by one, so that batches share a primitive."""
    b.spend(work := _work(tensors))
    src, count = tensors[0], tensors[0].shape[0]
    if b.is_exact or src.ndim != tensors[1].ndim or count == 1 or not _is_large(tensors[-1], work):
        return [b.exact(describe, options, tensors, is_shared=True)]
    b.lose(costs.STEP * (count - 1))
    are_maps = [t is not None and at not in (1, 2) for at, t in enumerate(tensors)]
    first = [
        t.narrow(0, 0, 1) if is_map else t for t, is_map in zip(tensors, are_maps, strict=True)
    ]
    pitches = [t.nbytes if is_map else 0 for t, is_map in zip(first, are_maps, strict=True)]
    plan = b.exact(describe, options, first, is_shared=True).plan
    return [b.piece(plan, first, [at * pitch for pitch in pitches]) for at in range(count)]


def _is_large(dst: Tensor, work: float) -> bool:
    """Whether one sample of a batch repays a step, and a pass over the weights."""
    count = dst.shape[0]
    return work > _STEPS * costs.STEP * count and prod(dst.shape[2:]) > _STEPS * costs.ROWS_PER_PASS


def _tiled(b: Binder, family: tiles.Family, options: Any, *tensors: Any) -> list[Piece]:
    src, work = tensors[0], _work(tensors)
    given = (src.shape[0], *src.shape[2:]) if src.ndim == len(family.order) else (1, *src.shape[1:])
    cut: list[tiles.Tile] = []
    if not b.is_exact:
        # A model has many filters, so each starts with the fewest tiles.
        bits = b.fineness(family.name, work) - 1
        slack = costs.ROWS_PER_PASS + int(costs.STEP / costs.of_products(family.products))
        cover = partial(tiles.spans, bits=bits, slack=slack, may_overlap=True, most=_LONGEST_TILE)
        sizes, cut = family.cut(given, cover)
    if not cut:
        return _exactly(b, _described, options, *tensors)
    b.spend(work)
    extra = sum([form[0] for form, *_ in cut]) - prod(sizes) + costs.ROWS_PER_PASS * (len(cut) - 1)
    b.lose(costs.STEP * (len(cut) - 1) + costs.of_products(extra * family.products))
    pieces, found = list[Piece](), {}
    for form, read, written in cut:
        if form not in found:
            create = partial(compile_tile, compile_exact, family, form)
            found[form] = b.part((family.name, form), create)
        shifts = [0] * len(tensors)
        for rows, start in ((family.reads, read), (family.writes, written)):
            for row in rows:
                shifts[row.slot] = start * row.nbytes
        pieces.append(b.piece(found[form], tensors, shifts))
    return pieces


@plans("convolution")
def _convolution(a: Walk, o: ops.Convolution, *values: Any) -> Value:
    (x, weight, bias, residual), form = values, a.node.filter
    spatial, vectors = len(form.window.kernel), (weight.tensor, a.regular(bias))
    true = _result(form, x.tensor.like(x.shape))
    checks.shaped("bias", vectors[1], (form.out_channels,))
    checks.shaped("residual", residual and true.like(residual.shape), true.shape)
    if len({value.tensor.dtype for value in values if value}) > 1:
        raise InputError("the dtypes differ")
    is_pointwise = (
        prod(form.window.kernel + form.window.stride) == 1 and x.shape[2:] == true.shape[2:]
    )
    is_batched = x.tensor.ndim == spatial + 2
    has_blocks = spatial == 2 and not o.precision and _suits_blocks(x, form)  # Those have no tiles.
    if spatial > 1 and is_batched and (has_blocks or not is_pointwise):
        x = a.in_bucket(x)
    elif x.extent and not is_batched:
        x = Value(a.plain(x))
    result = _result(form, x.tensor)
    if x.extent:
        has_patches = a.node in patches_of(a.graph)
        work = _work(hint_of((x.tensor, weight.tensor, result)))
        a.map_work += work * (SHARE_OF_TIME if has_patches else 1)
        a.filters[weight.tensor.shape, o, residual is None] = costs.CONVOLUTION * (1 + has_patches)
        residual = residual and a.enlarged(residual, result.shape[2:])
    elif residual and residual.extent:
        residual = Value(a.plain(residual))
    value = _convolved(a, o, result, x, vectors, residual, is_pointwise)
    return value._replace(extent=x.extent and true.shape[2:])


def _convolved(
    a: Walk, o: Any, result: Tensor, x: Value, vectors: Any, residual: Any, is_pointwise: bool
) -> Value:
    form, weight, patch = a.node.filter, vectors[0], patches_of(a.graph).get(a.node)
    is_spent = (
        bool(residual) and a.is_spent(residual.tensor, x.tensor) and a.is_own(residual.tensor)
    )
    is_planar = x.tensor.ndim == weight.ndim == 4 and (o.precision or result.dtype) == "float32"
    if is_planar and patch:
        a.fill_border(x, None)
        return _by_patches(a, o, result, x, vectors, residual, is_spent)
    a.fill_border(x, form.window.after if form.output_padding is None else None)
    is_blocked = is_planar and _suits_blocks(x, form)
    if is_blocked and _has_blocked_kernel(a, o, result, x, vectors, residual):
        return _in_blocks(a, o, result, x, vectors, residual, is_spent)
    spatial = len(form.window.kernel)
    order = [axis - (spatial + 2 - result.ndim) for axis in channels_last(spatial + 2)]
    order = [axis for axis in order if axis >= 0]
    has_tiles = varies(result.shape) and (is_pointwise or spatial == 1)
    is_depthwise = 1 < form.groups == form.in_channels == form.out_channels
    if is_depthwise and form.output_padding is not None and not x.lanes and x.tensor.is_dense():
        order, has_tiles = sorted(order), False  # Transposing would take longer than the filter.
    src, addend = (value and a.laid_out(value, order) for value in (x, residual))
    tensors = src, *vectors, addend, (dst := a.temporary(result, order))
    # With a tile's kernel, an exact 1-d one needs no second copy of the weights.
    options = o, spatial > 1 and not x.extent
    family = None
    if has_tiles:
        family = tiles.family_of(_described((o, True), *binder.bare(hint_of(tensors))))
    if family:
        a.add(_tiled, a.known.setdefault(family.name, family), options, on=tensors)
    else:
        a.add(_exactly, _described, options, on=tensors)
    return Value(dst)


def _by_patches(
    a: Walk, o: Any, result: Tensor, x: Value, vectors: Any, residual: Any, is_spent: bool
) -> Value:
    order = channels_last(4)
    src, addend = a.laid_out(x, order), residual and a.whole(residual)
    if addend and addend.is_dense(order) and (is_spent or residual.lanes):
        dst = addend.like(addend.shape, order)
    else:
        dst = a.temporary(result, order)
        if addend:
            a.copy(addend, dst, bool(x.extent))
    form = patches_of(a.graph)[a.node], a.node.filter.window.before, residual is not None
    a.add(_patching, (o, not x.extent), *form, on=[src, *vectors, dst])
    return Value(dst)


def _patching(
    b: Binder, options: Any, patch: Dims, padding: Dims, is_added: bool, *tensors: Any
) -> list[Piece]:
    """Maps that are too small for Winograd's method get the plain one, in the same layout."""
    (src, weight, bias, dst), activation = tensors, options[0].activation
    if patches.pays(dst, weight, padding, patch):
        after = activation and activation_of(activation), is_added
        return patches.convolve(b, patch, padding, *after, *tensors)
    residual, pieces = None, list[Piece]()
    if is_added:
        b.reserve(dst.nbytes)
        residual = dst._replace(slot=WORKSPACE, offset=0)
        pieces.append(b.exact(described_copy, None, (dst, residual), is_shared=True))
    return pieces + _exactly(b, _described, options, src, weight, bias, residual, dst)


def _suits_blocks(x: Value, form: Filter) -> bool:
    """Whether a convolution should take its channels in blocks. Channels-last maps stay so."""
    lanes, channels = library.load().lanes, form.in_channels
    is_last = not x.lanes and x.tensor.strides[1] == 1
    if lanes < 8 or form.output_padding is not None or form.out_channels % lanes:
        return False
    return channels < lanes or not (channels % lanes or is_last)


def _has_blocked_kernel(
    a: Walk, o: Any, result: Tensor, x: Value, vectors: Any, residual: Any
) -> bool:
    """Try it at the hints. The plan then finds that primitive among the parts."""
    options = o, library.load().lanes, residual is not None
    tensors = hint_of((x.tensor.like(x.tensor.shape), *vectors, result))
    if (key := (options, *(t and t[:3] for t in tensors))) not in a.known:
        try:
            a.known[key] = Binder(a.supply, True, {}).exact(_described_in_blocks, options, tensors)
        except UnsupportedError:
            a.known[key] = None
    return a.known[key] is not None


def _in_blocks(
    a: Walk, o: Any, result: Tensor, x: Value, vectors: Any, residual: Any, is_spent: bool
) -> Value:
    lanes = library.load().lanes
    src = a.laid_out(x) if x.tensor.shape[1] < lanes else a.in_blocks(x, lanes).tensor
    if residual is None:
        dst = Value(a.temporary(result), lanes)
    else:  # The sum overwrites it.
        dst = a.in_blocks(residual, lanes, is_copied=not is_spent)
    options = o, lanes, residual is not None
    a.add(_exactly, _described_in_blocks, options, on=[src, *vectors, dst.tensor])
    return dst

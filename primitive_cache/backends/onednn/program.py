"""Assemble primitives, and the reorders between them, into a plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from numpy.typing import NDArray

from primitive_cache import accounting, forking
from primitive_cache.backends.assembly import Assembly
from primitive_cache.backends.onednn import footprint, pages
from primitive_cache.backends.onednn.binding.constants import Arg
from primitive_cache.backends.onednn.binding.library import Handle, Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc, data_type_of
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.plan import (
    Buffer,
    Check,
    OneDnnPlan,
    Step,
    Sweep,
    address,
    aligned_bytes,
)
from primitive_cache.backends.protocol import Packing, Supply
from primitive_cache.ir.tensors import OUTPUT, SCRATCH, Tensor, coalesce

_MAPPED_FROM = 256 << 10
_LIGHT = "binary", "eltwise_forward", "layer_normalization_forward", "reduction", "reorder"
_LIGHT_BYTES = 48 << 10


def _is_spread(tensor: Tensor) -> bool:
    """Whether no two elements are neighbours. In 3.13, a reorder that transposes overlooks that."""
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    return min((stride for n, stride in pairs if n > 1), default=1) > 1


class Kernel:
    """One primitive that many plans share, as a part."""

    def __init__(self, desc: PrimitiveDesc) -> None:
        self.primitive, self.nbytes = footprint.create(desc)
        self.kind, self.name = desc.kind, _name(desc)
        self.pad = desc.memory_desc(Arg.SCRATCHPAD)
        self._charge = accounting.Charge(accounting.PRIMITIVES, self.nbytes)


def _name(desc: PrimitiveDesc) -> str:
    return f"{desc.kind},{desc.implementation}"


def _is_light(kind: str, arguments: dict[int, Buffer]) -> bool:
    return kind in _LIGHT and all(each.layout.nbytes <= _LIGHT_BYTES for each in arguments.values())


class Program(Assembly):
    """A plan under construction."""

    def __init__(self, lib: Library, supply: Supply | None = None) -> None:
        super().__init__()
        self.lib = lib
        self.supply, self._owns_parts = supply or Supply(), supply is None
        self._steps: list[tuple[Step, MemoryDesc | None]] = []
        self._names: list[str] = []
        self.nbytes = 0
        self._reorders: dict[object, PrimitiveDesc] = {}
        self._primitives: dict[PrimitiveDesc, Handle] = {}
        self._packing: Packing | None = None
        self.check: Check | None = None

    def layout(self, tensor: Tensor | None) -> MemoryDesc | None:
        return None if tensor is None else MemoryDesc.strided(self.lib, tensor)

    def any_layout(self, tensor: Tensor) -> MemoryDesc:
        return MemoryDesc.tagged(self.lib, tensor.shape, data_type_of(tensor.dtype))

    def copy(self, src: Tensor, dst: Tensor, sweep: Sweep | None = None) -> None:
        dst, src = coalesce(dst, src)
        if sweep is None and src.order != dst.order and 0 not in src.strides:
            src = self.source(src, src.order) if _is_spread(src) else src
            if _is_spread(dst):
                self.copy(src, dense := self.temporary(dst, dst.order))
                dst, src = coalesce(dst, dense)
        self.reorder(self.buffer(src), self.buffer(dst), sweep)

    def add(
        self,
        desc: PrimitiveDesc,
        inputs: Mapping[Any, Tensor | Buffer | None],
        outputs: Mapping[int, Tensor | Buffer],
        sweep: Sweep | None = None,
    ) -> None:
        """Add a primitive, with a reorder for each argument that it wants in another layout."""
        arguments: dict[int, Buffer] = {}
        afterwards = []
        for number, given in (*inputs.items(), *outputs.items()):
            if given is None:
                continue
            arguments[number] = buffer = self.buffer(given)
            if desc.takes(number, buffer.layout):
                continue
            wanted = desc.memory_desc(number)
            arguments[number] = staged = Buffer(wanted, SCRATCH, self.reserve(wanted.nbytes))
            dense = None
            if isinstance(given, Tensor) and _is_spread(given):
                dense = self.temporary(given, given.order)
                buffer = self.buffer(dense)
            if number in outputs:
                afterwards.append((staged, buffer, dense, given))
            else:
                if dense:
                    self.copy(cast(Tensor, given), dense)
                self.reorder(buffer, staged)
        self.add_as_it_is(desc, arguments, sweep)
        for staged, buffer, dense, given in afterwards:
            self.reorder(staged, buffer)
            if dense:
                self.copy(dense, cast(Tensor, given))

    def add_as_it_is(
        self, desc: PrimitiveDesc, arguments: dict[int, Buffer], sweep: Sweep | None = None
    ) -> None:
        """Add a primitive whose arguments have the layouts that it wants."""
        if desc not in self._primitives:
            self._names.append(_name(desc))
            self._primitives[desc], nbytes = footprint.create(desc)
            self.nbytes += nbytes
        pad = desc.memory_desc(Arg.SCRATCHPAD) if desc.nbytes(Arg.SCRATCHPAD) else None
        step = Step(self._primitives[desc], arguments, sweep, _is_light(desc.kind, arguments))
        self._steps.append((step, pad))

    def add_shared(self, kernel: Kernel, arguments: Mapping[int, Tensor | Buffer]) -> None:
        """Add a primitive that is a part of its own, and takes these layouts as they are."""
        self._names.append(kernel.name)
        self.nbytes += kernel.nbytes * self._owns_parts
        buffers = {number: self.buffer(tensor) for number, tensor in arguments.items()}
        pad = kernel.pad if kernel.pad.nbytes else None
        self._steps.append(
            (Step(kernel.primitive, buffers, None, _is_light(kernel.kind, buffers)), pad)
        )

    def reorder(self, src: Buffer, dst: Buffer, sweep: Sweep | None = None) -> None:
        if (layouts := (src.layout, dst.layout)) not in self._reorders:
            self._reorders[layouts] = PrimitiveDesc(self.lib, "reorder", *layouts)
        self.add_as_it_is(self._reorders[layouts], {Arg.SRC: src, Arg.DST: dst}, sweep)

    def packed(self, weight: Tensor, layout: MemoryDesc, packing: Packing | None = None) -> Buffer:
        """Ask the layer that owns `weight` to supply it in `layout`, by a reorder or `packing`."""
        self._packing = packing or WeightLayout(self.lib, weight, layout)
        return Buffer(layout, weight.slot)

    def finish(self, dst: Tensor) -> OneDnnPlan:
        self.deliver()
        # The steps run one after another, so they share one scratchpad.
        offset = self.reserve(max((pad.nbytes for _, pad in self._steps if pad), default=0))
        for step, pad in self._steps:
            if pad:
                step.arguments[Arg.SCRATCHPAD] = Buffer(pad, SCRATCH, offset)
        sweeps = sum(len(step.sweep or ()) for step, _ in self._steps)
        return OneDnnPlan(
            self.lib,
            [step for step, _ in self._steps],
            dst=dst,
            scratch_bytes=self.scratch_bytes,
            constants=bytes(self.constants),
            packing=self._packing,
            implementation=" ".join(self._names),
            nbytes=self.nbytes + footprint.of_plan(len(self._steps), sweeps) + len(self.constants),
            check=self.check,
        )

    def buffer(self, given: Tensor | Buffer) -> Buffer:
        if isinstance(given, Buffer):
            return given
        layout = MemoryDesc.strided(self.lib, given)
        return Buffer(layout, given.slot, given.offset * given.itemsize)


class Packed:
    __slots__ = ("_charge", "array")

    def __init__(self, nbytes: int) -> None:
        self.array = (pages.side_by_side if nbytes >= _MAPPED_FROM else aligned_bytes)(nbytes)
        self._charge = accounting.Charge(accounting.WEIGHTS, nbytes)


class WeightLayout:
    def __init__(self, lib: Library, weight: Tensor, layout: MemoryDesc) -> None:
        self.name = layout.name
        self.nbytes = layout.nbytes
        self._lib = lib
        self.weight = weight
        self.layout = layout

    def reorder(self) -> OneDnnPlan:
        """Return a plan that packs weights which have the descriptor's strides."""
        with forking.native_code():
            program = Program(self._lib)
            parts = self._parts(program, self.weight._replace(slot=0, offset=0))
            for at, part in enumerate(parts):
                packed = Buffer(self.layout, OUTPUT, at * self.layout.nbytes)
                program.reorder(program.buffer(part), packed)
            return program.finish(self.weight)

    def _parts(self, p: Program, weight: Tensor) -> list[Tensor]:
        """Return what lies side by side once packed, each in the layout."""
        return [weight]

    def pack(self, weight: NDArray[Any]) -> Packed:
        """The reorder runs once, so it is not kept."""
        if not weight.flags.aligned:  # As those mapped from a file may be.
            weight = weight.copy(order="K")
        packed = Packed(self.nbytes)
        self.reorder().run([address(weight)], address(packed.array))
        return packed

"""Assemble primitives, and the reorders between them, into a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from primitive_cache import accounting
from primitive_cache.backends.onednn import footprint
from primitive_cache.backends.onednn.constants import DATA_TYPES, Arg
from primitive_cache.backends.onednn.library import Handle, Library
from primitive_cache.backends.onednn.objects import Choice, Layout
from primitive_cache.backends.onednn.plan import Buffer, OneDnnPlan, Step, address, aligned_bytes
from primitive_cache.backends.staging import Staging
from primitive_cache.tensors import OUTPUT, SCRATCH, Tensor, coalesce


class Program(Staging):
    """A plan under construction."""

    def __init__(self, lib: Library) -> None:
        super().__init__()
        self.lib = lib
        self._steps: list[tuple[Step, Layout]] = []
        self._choices: list[Choice] = []
        self._layouts: dict[object, Layout] = {}
        self._reorders: dict[object, tuple[Choice, Handle]] = {}
        self._packing: _Packing | None = None

    def layout(self, tensor: Tensor | None) -> Layout | None:
        return None if tensor is None else self._strided(tensor)

    def _strided(self, tensor: Tensor) -> Layout:
        if (layout := self._layouts.get(tensor[:3])) is None:
            layout = self._layouts[tensor[:3]] = Layout.strided(self.lib, tensor)
        return layout

    def any_layout(self, tensor: Tensor) -> Layout:
        return Layout.tagged(self.lib, tensor.shape, DATA_TYPES[tensor.dtype])

    def copy(self, src: Tensor, dst: Tensor) -> None:
        dst, src = coalesce(dst, src)
        form = src[:3], dst[:3]
        if form not in self._reorders:
            choice = Choice(self.lib, "reorder", self.layout(src), self.layout(dst))
            self._reorders[form] = choice, self._compile(choice)
        self._append(
            *self._reorders[form], {Arg.SRC: self._buffer(src), Arg.DST: self._buffer(dst)}
        )

    def add(
        self,
        choice: Choice,
        inputs: Mapping[Any, Tensor | Buffer | None],
        outputs: Mapping[int, Tensor | Buffer],
        sweep: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        """Add a primitive, with a reorder for each argument that it wants in another layout."""
        arguments: dict[int, Buffer] = {}
        afterwards = []
        for number, given in (*inputs.items(), *outputs.items()):
            if given is None:
                continue
            arguments[number] = buffer = self._buffer(given)
            wanted = choice.layout(number)
            if wanted.nbytes and not wanted.equals(buffer.layout):
                arguments[number] = staged = Buffer(wanted, SCRATCH, self.reserve(wanted.nbytes))
                if number in outputs:
                    afterwards.append((staged, buffer))
                else:
                    self.reorder(buffer, staged)
        self._append(choice, self._compile(choice), arguments, sweep)
        for staged, buffer in afterwards:
            self.reorder(staged, buffer)

    def reorder(self, src: Buffer, dst: Buffer) -> None:
        choice = Choice(self.lib, "reorder", src.layout, dst.layout)
        self._append(choice, self._compile(choice), {Arg.SRC: src, Arg.DST: dst})

    def packed(self, weight: Tensor, layout: Layout) -> Buffer:
        """Ask the layer that owns `weight` to supply it in `layout`."""
        self._packing = _Packing(self.lib, weight, layout)
        return Buffer(layout, weight.slot)

    def finish(self, dst: Tensor) -> OneDnnPlan:
        self.deliver()
        # The steps run one after another, so they share one scratchpad.
        offset = self.reserve(max((pad.nbytes for _, pad in self._steps), default=0))
        for step, pad in self._steps:
            if pad.nbytes:
                step.arguments[Arg.SCRATCHPAD] = Buffer(pad, SCRATCH, offset)
        sweeps = sum(len(step.sweep or ()) for step, _ in self._steps)
        return OneDnnPlan(
            self.lib,
            [step for step, _ in self._steps],
            dst=dst,
            scratch_bytes=self.scratch_bytes,
            constants=bytes(self.constants),
            packing=self._packing,
            implementation=" ".join(f"{c.kind},{c.implementation}" for c in self._choices),
            nbytes=footprint.of_plan(self._choices, len(self._steps), sweeps) + len(self.constants),
        )

    def _buffer(self, given: Tensor | Buffer) -> Buffer:
        if isinstance(given, Buffer):
            return given
        return Buffer(self._strided(given), given.slot, given.offset * given.itemsize)

    def _compile(self, choice: Choice) -> Handle:
        self._choices.append(choice)
        return choice.compile()

    def _append(
        self,
        choice: Choice,
        primitive: Handle,
        arguments: dict[int, Buffer],
        sweep: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        self._steps.append((Step(primitive, arguments, sweep), choice.layout(Arg.SCRATCHPAD)))


class _Packed:
    __slots__ = ("_charge", "array")

    def __init__(self, nbytes: int) -> None:
        self.array = aligned_bytes(nbytes)
        self._charge = accounting.Charge(accounting.WEIGHTS, nbytes)


class _Packing:
    def __init__(self, lib: Library, weight: Tensor, layout: Layout) -> None:
        self.name = layout.name
        self.nbytes = layout.nbytes
        self._lib = lib
        self._weight = weight
        self._layout = layout

    def pack(self, weight: NDArray[Any]) -> _Packed:
        """Copy weights with the descriptor's strides. The reorder runs once, so it is not kept."""
        lib = self._lib
        if not weight.flags.aligned:  # As those mapped from a file may be.
            weight = weight.copy(order="K")
        packed = _Packed(self.nbytes)
        with lib.gate:
            program = Program(lib)
            program.reorder(
                Buffer(Layout.strided(lib, self._weight), 0), Buffer(self._layout, OUTPUT)
            )
            program.finish(self._weight).run([address(weight)], address(packed.array))
        return packed

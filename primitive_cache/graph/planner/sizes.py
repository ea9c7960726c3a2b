"""Sizes that vary. The planner computes with them as with integers, and that leaves a program.

Each has a *hint*, which is its value in the request that is being planned. A comparison is answered
by the hints, and leaves a *guard*, so the plan holds for exactly the sizes that pass all guards.
Code that needs a true integer gets the hint, and so pins the size.

Sizes that differ leave no guard, since each chance equality would cost a plan. So the planner must
be right for equal sizes that it takes for different, as when it copies what is dense by chance.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from primitive_cache.ir.tiles import round_side

#: The numbers of some atoms, in order. It stands for their product.
Atoms = tuple[int, ...]
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}


class Size:
    """A factor times some atoms. Within a trace, equal ones are the same object."""

    __slots__ = ("_name", "atoms", "factor", "hint", "trace")

    def __init__(self, trace: Trace, factor: int, atoms: Atoms, hint: int) -> None:
        self.trace, self.factor, self.atoms, self.hint = trace, factor, atoms, hint
        self._name = f"a{atoms[0]}" if factor == len(atoms) == 1 else ""

    def __repr__(self) -> str:
        return repr(self.hint)

    def __format__(self, form: str) -> str:
        return format(self.hint, form)

    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        """Its variable in the program."""
        if not self._name:
            factors = [str(self.factor)] * (self.factor != 1) + [f"a{at}" for at in self.atoms]
            self._name = self.trace.assign(f"s{len(self.trace.lines)}", " * ".join(factors))
        return self._name

    def __add__(self, other: Any) -> Any:
        if type(other) is int and not other:
            return self
        terms = self.trace.terms(self)
        for atoms, factor in self.trace.terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return self.trace.sum(terms)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size):
            return self.trace.product(self.factor * other.factor, self.atoms + other.atoms)
        if (factor := operator.index(other)) == 1:
            return self
        return self.trace.product(self.factor * factor, self.atoms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Any) -> Any:
        return self.trace.quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.trace.quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            if other.trace is not self.trace or self.trace.differ_by_rounding(self, other):
                return False
        elif not isinstance(other, int):
            return False
        return self.hint == hint_of(other) and self.trace.decide(self, "==", other)

    def __lt__(self, other: Any) -> bool:
        return self.trace.decide(self, "<", other)

    def __le__(self, other: Any) -> bool:
        return self.trace.decide(self, "<=", other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        return float(operator.index(self))

    def __pow__(self, exponent: float) -> Any:
        return operator.index(self) ** exponent

    def __index__(self) -> int:
        self.trace.decide(self, "==", self.hint)
        return self.hint


def _name(size: Any) -> str:
    return size.name if isinstance(size, Size) else repr(size)


def hint_of(value: Any) -> Any:
    """Return a size, or any tuple with sizes in it, as it is in this request. No guard is left."""
    if isinstance(value, Size):
        return value.hint
    if isinstance(value, tuple) and varies(value):
        return tuple.__new__(type(value), map(hint_of, value))
    return value


def varies(value: Any) -> bool:
    if not isinstance(value, tuple):
        return type(value) is Size
    return any(varies(item) for item in value if type(item) is not int)


def sizes_in(value: Any) -> Iterator[Size]:
    if type(value) is Size:
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from sizes_in(item)


def rounded(side: Any, bits: Any) -> Any:
    """Return a map's side within its bucket. This leaves no guard."""
    if not isinstance(side, Size):
        return side
    trace = side.trace
    if side.name not in trace.sides:
        code = f"lent[{len(trace.sides)}] if lent else round_side({side.name}, {_name(bits)})"
        trace.sides[side.name] = found = trace.atom(code, round_side(side.hint, hint_of(bits)))
        trace.roundings |= trace.roots(found)
    return trace.sides[side.name]


def largest(sizes: Iterable[Any]) -> Any:
    """Return the largest of some counts, or 0. Unlike `max`, this leaves no guard."""
    factors: dict[Atoms, Any] = {(): 0}
    for size in sizes:
        atoms = size.atoms if isinstance(size, Size) else ()
        if atoms not in factors or hint_of(size) > hint_of(factors[atoms]):
            factors[atoms] = size
    rivals = [size for size in factors.values() if isinstance(size, Size) or size]
    if len(rivals) < 2:
        return rivals[0] if rivals else 0
    code = f"max({', '.join(sorted(map(_name, rivals)))})"
    return rivals[-1].trace.atom(code, max(map(hint_of, rivals)), rivals)


class Trace:
    """The program that computes a plan's sizes from a request's numbers, and checks its guards."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._decided: dict[object, bool] = {}
        self._hints: list[int] = []
        #: For each atom, a bit for each number or rounded side that it is made of.
        self._roots: list[int] = []
        self.roundings = 0
        #: The rounded sides, by the names of the true ones.
        self.sides: dict[str, Size] = {}
        self._atoms: dict[object, Size] = {}
        self._sums: dict[Atoms, dict[Atoms, int]] = {}
        self._products: dict[tuple[int, Atoms], Size] = {}

    def assign(self, name: str, code: str) -> str:
        self.lines.append(f"{name} = {code}")
        return name

    def roots(self, size: Any) -> int:
        atoms = size.atoms if isinstance(size, Size) else ()
        return functools.reduce(operator.or_, map(self._roots.__getitem__, atoms), 0)

    def are_rounded(self, sizes: Iterable[Size], others: Iterable[Any]) -> bool:
        """Whether sizes are made only of rounded sides, and of what those others are made of."""
        allowed = functools.reduce(operator.or_, map(self.roots, others), self.roundings)
        return not any(self.roots(size) & ~allowed for size in sizes)

    def differ_by_rounding(self, left: Size, right: Size) -> bool:
        """Whether only one of them has some rounded side. They are then equal by chance at most."""
        return bool((self.roots(left) ^ self.roots(right)) & self.roundings)

    def atom(self, code: str, hint: int, parts: Iterable[Any] = ()) -> Size:
        """Return what a Python expression of some `parts` gives. A request's numbers are `n`."""
        if code not in self._atoms:
            self.assign(f"a{len(self._hints)}", code)
            roots = functools.reduce(operator.or_, map(self.roots, parts), 0)
            self._roots.append(roots or 1 << len(self._hints))
            self._hints.append(hint)
            self._atoms[code] = self.product(1, (len(self._hints) - 1,))
        return self._atoms[code]

    def product(self, factor: int, atoms: Iterable[int]) -> Any:
        if not factor or not (atoms := tuple(sorted(atoms))):
            return factor
        if (size := self._products.get((factor, atoms))) is None:
            hint = factor * math.prod(self._hints[at] for at in atoms)
            size = self._products[factor, atoms] = Size(self, factor, atoms, hint)
        return size

    def terms(self, size: Any) -> dict[Atoms, int]:
        if not isinstance(size, Size):
            return {(): operator.index(size)}
        terms = self._sums.get(size.atoms, {size.atoms: 1})
        return {atoms: size.factor * factor for atoms, factor in terms.items()}

    def sum(self, given: dict[Atoms, int]) -> Any:
        terms = sorted((atoms, factor) for atoms, factor in given.items() if factor)
        if len(terms) < 2:
            return self.product(terms[0][1], terms[0][0]) if terms else 0
        common = math.gcd(*(factor for _, factor in terms))
        own = {atoms: factor // common for atoms, factor in terms}
        parts = [self.product(factor, atoms) for atoms, factor in own.items()]
        atom = self.atom(" + ".join(map(_name, parts)), sum(map(hint_of, parts)), parts)
        self._sums[atom.atoms] = own
        return atom * common

    def quotient(self, size: Any, divisor: Any) -> Any:
        if isinstance(size, Size) and isinstance(divisor, Size):
            left = Counter(size.atoms)
            left.subtract(divisor.atoms)
            if min(left.values()) >= 0 and not size.factor % divisor.factor and divisor > 0:
                return self.product(size.factor // divisor.factor, left.elements())
        elif isinstance(size, Size):
            terms = self.terms(size)
            if not any(factor % divisor for atoms, factor in terms.items() if atoms):
                return self.sum({atoms: factor // divisor for atoms, factor in terms.items()})
        if isinstance(divisor, Size) and self.decide(divisor, "==", 0):
            raise ZeroDivisionError("a size is 0")
        code, hint = f"{_name(size)} // {_name(divisor)}", hint_of(size) // hint_of(divisor)
        return self.atom(code, hint, (size, divisor))

    def decide(self, left: Size, comparison: str, right: Any) -> bool:
        key = left.name, comparison, _name(right)  # Sizes themselves would compare by a guard.
        if (holds := self._decided.get(key)) is None:
            holds = self._decided[key] = _COMPARISONS[comparison](left.hint, hint_of(right))
            if left is not right:
                self.lines.append(f"if {'not ' * holds}{' '.join(key)}: return None")
        return holds

    def compiled(self, value: Any) -> Callable[..., Any]:
        """Return a function of a request's numbers. It gives `value` for them, or else None.

        It may also get larger `sides`, to use in place of the rounded ones.
        """
        constants: dict[str, Any] = {"new": tuple.__new__, "round_side": round_side}

        def constant(each: Any) -> str:
            constants[name := f"c{len(constants)}"] = each
            return name

        def code(each: Any) -> str:
            if isinstance(each, Size):
                return each.name
            if not varies(each):
                return constant(each)
            items = f"({', '.join(map(code, each))},)"
            return items if type(each) is tuple else f"new({constant(type(each))}, {items})"

        result = code(value)  # Only names and integers reach the text.
        exec("\n ".join(["def compute(n, lent=()):", *self.lines, f"return {result}"]), constants)
        compute: Callable[..., Any] = constants.pop("compute")
        return compute

"""Index expressions: integer polynomials over variables, quotients and remainders.

Sizes, offsets and launch grids are all written in them. Every variable is non-negative, division
floors, and an expression without variables is a plain `int`. Expressions are kept in one normal
form, so `==` is cheap; `simplify` goes further, with the ranges of the loop variables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from numbers import Real
from typing import Any, TypeAlias

from transroad.support.utils.lazy import cached_property

RESULTS_KEPT = 4096
"""Equal layers ask the same questions about their sizes."""


@dataclass(frozen=True)
class Division:
    """A quotient or a remainder that could not be worked out."""

    numerator: Size
    denominator: Size
    is_remainder: bool

    @cached_property
    def variables(self) -> frozenset[str]:
        return variables(self.numerator, self.denominator)

    def __str__(self) -> str:
        return _show_atom(self, _MLIR)


class Expr:
    """A sum of monomials with integer coefficients. Build one from `var` with operators."""

    def __init__(self, terms: dict[Monomial, int]):
        self.terms = terms

    @cached_property
    def variables(self) -> frozenset[str]:
        atoms = (atom for monomial in self.terms for atom in monomial)
        return frozenset().union(*({a} if isinstance(a, str) else a.variables for a in atoms))

    @cached_property
    def is_polynomial(self) -> bool:
        return all(isinstance(atom, str) for monomial in self.terms for atom in monomial)

    @cached_property
    def _text(self) -> str:
        return show(self, _MLIR)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Expr) else NotImplemented

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (Expr, int, Real)):
            return NotImplemented
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (Expr, int, Real)):
            return NotImplemented
        return _collect(
            (tuple(sorted(m + n, key=str)) if n else m, c * d)
            for m, c in self.terms.items()
            for n, d in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]
Atom: TypeAlias = str | Division
Monomial: TypeAlias = tuple[Atom, ...]
Extents: TypeAlias = Mapping[str, Size]
"""Loop variables, each with the size that it stays below."""


def var(name: str) -> Expr:
    return Expr({(name,): 1})


def axes(rank: int, prefix: str = "d") -> Index:
    """The index `(d0, d1, ...)` of a tensor of this rank."""
    return tuple(var(f"{prefix}{axis}") for axis in range(rank))


def by_axis(sizes: Sequence[Size], prefix: str = "d") -> dict[str, Size]:
    """`{"d0": sizes[0], ...}`: a shape as extents, or an index as a substitution."""
    return {f"{prefix}{axis}": size for axis, size in enumerate(sizes)}


def terms(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def variables(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(size.variables for size in sizes if isinstance(size, Expr)))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


@lru_cache(RESULTS_KEPT, typed=True)
def ceil_div(size: Size, step: Size) -> Size:
    return (size + step - 1) // step


def round_up(size: Size, step: int) -> Size:
    return ceil_div(size, step) * step


def flatten(index: Index, shape: Shape) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for coordinate, extent in zip(index, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: Size, shape: Shape) -> Index:
    """The index at a row-major `position`, which must lie inside `shape`."""
    index: list[Size] = []
    for extent in reversed(shape[1:]):
        position, coordinate = divide(position, extent)
        index.append(coordinate)
    return (position, *reversed(index)) if shape else ()


def substitute(size: Size, values: Mapping[str, Size], extents: Extents | None = None) -> Size:
    """`size` with some variables replaced, simplified for the loop variables in `extents`."""
    if isinstance(size, int) or (size.is_polynomial and size.variables.isdisjoint(values)):
        return size

    def rebuild(atom: Atom) -> Size:
        if isinstance(atom, str):
            return values[atom] if atom in values else var(atom)
        numerator = substitute(atom.numerator, values, extents)
        denominator = substitute(atom.denominator, values, extents)
        return divide(numerator, denominator, extents)[atom.is_remainder]

    return _recombine(_map_atoms(size, rebuild), extents)


def simplify(size: Size, extents: Extents) -> Size:
    """Remove the quotients and remainders that the ranges decide."""
    return substitute(size, {name: 0 for name, end in extents.items() if end == 1}, extents)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms.items():
        for atom in monomial:
            if isinstance(atom, str):
                term *= values[atom]
            else:
                top, bottom = evaluate(atom.numerator, values), evaluate(atom.denominator, values)
                term *= divmod(top, bottom)[atom.is_remainder] if bottom else 0
        total += term
    return total


def tabulate(size: Size, values: Mapping[str, Any]) -> Any:
    """As `evaluate`, on NumPy's or PyTorch's arrays, which broadcast."""
    total: Any = 0
    for monomial, coefficient in terms(size).items():
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, str):
                term = term * values[atom]
            else:
                top, bottom = tabulate(atom.numerator, values), tabulate(atom.denominator, values)
                bottom = bottom + (bottom == 0)
                term = term * (top % bottom if atom.is_remainder else top // bottom)
        total = total + term
    return total


def divide(numerator: Size, denominator: Size, extents: Extents | None = None) -> tuple[Size, Size]:
    """Quotient and remainder. The denominator is positive wherever the result is used."""
    if denominator == 0:  # only an empty tensor divides by its size
        return 0, 0
    if isinstance(numerator, int) and isinstance(denominator, int):
        return divmod(numerator, denominator)
    whole, rest = _split_multiples(numerator, denominator)
    if rest == -1:
        return whole - 1, denominator - 1
    if rest == 0 or is_within(rest, denominator, extents):
        return whole, rest
    # (f * high + low) // (f * d) -> high // d, if 0 <= low < f
    for factor in _common_factors(rest, denominator):
        high, low = _split_multiples(rest, factor)
        if low == 0 or is_within(low, factor, extents):
            quotient, remainder = divide(high, denominator // factor, extents)
            return whole + quotient, remainder * factor + low
    quotient, remainder = (_atom(Division(rest, denominator, kind)) for kind in (False, True))
    match list(terms(rest).items()):
        case [((Division(top, bottom, is_remainder=False),), 1)]:
            # (x // a) // b -> x // (a * b)
            quotient = divide(top, bottom * denominator, extents)[0]
        case [((Division(top, bottom, is_remainder=True),), 1)]:
            # (x % (k * b)) // b -> (x // b) % k, and (x % (k * b)) % b -> x % b
            times, left = _split_multiples(bottom, denominator)
            if left == 0:
                high, remainder = divide(top, denominator, extents)
                quotient = divide(high, times, extents)[1]
    return whole + quotient, remainder


def is_nonnegative(size: Size, extents: Extents | None = None) -> bool:
    """Whether `size >= 0` can be proved."""
    least = _bound(size, extents or {}, upper=False)
    return least is not None and all(c > 0 for c in terms(least).values())


def bounds(size: Size, extents: Extents) -> tuple[Size, Size] | None:
    """A lower and an upper one, in which no loop variable is left."""
    low, high = (_bound(size, extents, upper) for upper in (False, True))
    return None if low is None or high is None else (low, high)


def denominators(size: Size) -> list[Size]:
    found: list[Size] = []
    for x in _divisions(size):
        found += [x.denominator, *denominators(x.numerator), *denominators(x.denominator)]
    return found


def is_within(size: Size, end: Size, extents: Extents | None = None) -> bool:
    """Whether `0 <= size < end` can be proved."""
    return is_nonnegative(size, extents) and is_nonnegative(end - 1 - size, extents)


def upper_envelope(sizes: Iterable[Size]) -> Size:
    """A polynomial that is at least each of `sizes`: term by term, their greatest."""
    raised: dict[str, Size] = {}
    polynomials = [terms(_of_nonnegative_atoms(size, raised)) for size in sizes]
    monomials = dict.fromkeys(m for polynomial in polynomials for m in polynomial)
    envelope = _collect((m, max(p.get(m, 0) for p in polynomials)) for m in monomials)
    return substitute(envelope, raised) if raised else envelope


@lru_cache(RESULTS_KEPT, typed=True)
def is_at_least(size: Size, other: Size) -> bool:
    """Whether `size >= other` can be proved, even with quotients that may be negative."""
    excess = size - other
    return is_nonnegative(excess) or is_nonnegative(_of_nonnegative_atoms(excess, {}))


def _of_nonnegative_atoms(size: Size, raised: dict[str, Size]) -> Size:
    """Rewrites each quotient `q` that may be negative as `v - shift`, where `v = q + shift >= 0`.

    `raised` gets what each new variable `v` stands for.
    """

    def rewrite(atom: Atom) -> Size:
        if isinstance(atom, str) or atom.is_remainder or is_nonnegative(atom.numerator):
            return _atom(atom)
        numerator = terms(_of_nonnegative_atoms(atom.numerator, raised))
        shift = _collect((m, -c) for m, c in numerator.items() if c < 0) // atom.denominator + 1
        raised[f"[{atom}]"] = _atom(atom) + substitute(shift, raised)
        return var(f"[{atom}]") - shift

    return _map_atoms(size, rewrite) if isinstance(size, Expr) else size


def _collect(summands: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in summands:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Expr(total) if any(total) else total.get((), 0)


def _atom(atom: Atom) -> Size:
    return Expr({(atom,): 1})


def _map_atoms(size: Expr, replace: Callable[[Atom], Size]) -> Size:
    summands: list[tuple[Monomial, int]] = []
    for monomial, scale in size.terms.items():
        part = replace(monomial[0]) if len(monomial) == 1 else product(map(replace, monomial))
        summands += [(other, scale * c) for other, c in terms(part).items()]
    return _collect(summands)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _split_multiples(size: Size, unit: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `size == whole * unit + rest`. It finds multiples term by term."""
    lead, scale = _ordered(unit)[0]
    whole: Size = 0
    for monomial, coefficient in _ordered(size):
        cofactor = _without(monomial, lead)
        if not monomial and isinstance(unit, int):
            return whole + coefficient // unit, size - coefficient + coefficient % unit
        if cofactor is not None and coefficient % scale == 0:
            times = _collect([(cofactor, coefficient // scale)])
            if terms(times * unit).items() <= terms(size).items():
                whole, size = whole + times, size - times * unit
    return whole, size


def _common_factors(size: Size, denominator: Size) -> list[Size]:
    """Proper factors of `denominator` that also divide some term of `size`."""
    scale = gcd(*terms(denominator).values())
    factors: list[Size] = []
    for monomial, coefficient in _ordered(size):
        shared = tuple(
            a for a in dict.fromkeys(monomial) if all(a in m for m in terms(denominator))
        )
        factor = _collect([(shared, gcd(coefficient, scale))])
        if monomial and factor not in (1, denominator):
            factors.append(factor)
    return factors


def _divisions(size: Size) -> list[Division]:
    return [a for monomial, _ in _ordered(size) for a in monomial if isinstance(a, Division)]


def _recombine(size: Size, extents: Extents | None) -> Size:
    """`n * (x // n) + x % n -> x`, found by expanding each remainder and keeping what shrinks."""

    def weight(size: Size) -> int:
        return sum(1 + weight(atom.numerator) for atom in _divisions(size))

    def expand(size: Expr, atom: Division) -> Size:
        quotient = divide(atom.numerator, atom.denominator, extents)[0]
        expanded = atom.numerator - atom.denominator * quotient
        return _map_atoms(size, lambda other: expanded if other == atom else _atom(other))

    if isinstance(size, Expr) and len(divisions := _divisions(size)) > 1:
        for atom in divisions:
            if atom.is_remainder and weight(trial := expand(size, atom)) < weight(size):
                return _recombine(trial, extents)
    return size


def _bound(size: Size, extents: Extents, upper: bool) -> Size | None:
    """A bound on `size` in which no loop variable is left, if one can be found."""
    total: Size = 0
    for monomial, coefficient in terms(size).items():
        term: Size = coefficient
        for atom in monomial:
            factor = _bound_atom(atom, extents, upper == (coefficient > 0))
            if factor is None:
                return None
            term = term * factor
        total = total + term
    return total


def _bound_atom(atom: Atom, extents: Extents, upper: bool) -> Size | None:
    if isinstance(atom, str):
        if atom not in extents:
            return var(atom)
        return extents[atom] - 1 if upper else 0
    if not atom.is_remainder and not is_nonnegative(atom.numerator, extents):
        return None
    if atom.variables.isdisjoint(extents):
        return _atom(atom)
    if not upper:
        return 0
    if not variables(atom.denominator).isdisjoint(extents):
        return None
    if atom.is_remainder:
        return atom.denominator - 1
    most = _bound(atom.numerator, extents, upper=True)
    return None if most is None else most // atom.denominator


@dataclass(frozen=True)
class Notation:
    """How to write expressions down. By default, as MLIR's affine expressions are."""

    variable: Callable[[str], str] = str
    times: str = "*"
    division: Callable[[Division, str, str], str] = lambda atom, top, bottom: (
        f"{top} {'mod' if atom.is_remainder else 'floordiv'} {bottom}"
    )


_MLIR = Notation()


def _ordered(size: Size) -> list[tuple[Monomial, int]]:
    """Terms from the largest stride to the smallest, the constant last."""
    return sorted(terms(size).items(), key=lambda t: (-len(t[0]), -abs(t[1]), [*map(str, t[0])]))


def _show_atom(atom: Atom, notation: Notation) -> str:
    if isinstance(atom, str):
        return notation.variable(atom)

    def operand(size: Size) -> str:
        text = show(size, notation)
        return text if isinstance(size, int) or size in map(var, size.variables) else f"({text})"

    return notation.division(atom, operand(atom.numerator), operand(atom.denominator))


def show(size: Size, notation: Notation) -> str:
    text = ""
    for monomial, coefficient in sorted(_ordered(size), key=lambda term: term[1] < 0):
        # A division needs parentheses beside another factor, and after a leading minus.
        is_alone = len(monomial) == 1 and (coefficient == 1 or (text and coefficient == -1))
        factors = []
        for atom in monomial:
            shown = _show_atom(atom, notation)
            factors.append(shown if is_alone or isinstance(atom, str) else f"({shown})")
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        if text:
            text += " - " if coefficient < 0 else " + "
        elif coefficient < 0:
            text = "-"
        text += notation.times.join(factors)
    return text or "0"

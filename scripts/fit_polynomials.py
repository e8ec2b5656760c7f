"""Derives the coefficients of Helio's math functions by minimax fitting.

    python3 scripts/fit_polynomials.py | rustfmt > crates/kernel-ir/src/math/coefficients.rs

Each fit's worst weighted error, in units of the type's epsilon, goes to standard error.
"""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, getcontext
from fractions import Fraction
from itertools import groupby

getcontext().prec = 70
GRID_POINTS = 400
ONE = Decimal(1)
LN_2 = Decimal(2).ln()

Function = Callable[[Decimal], Decimal]


def series(z: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """Sums the power series that starts with 1 and whose nth coefficient is `ratio(n)` times the one before."""
    total, term, n = ONE, ONE, 0
    while abs(term) > Decimal("1e-55"):
        n += 1
        term *= z * ratio(n)
        total += term
    return total


def sin_ratio(z: Decimal) -> Decimal:
    """sin(x) / x, where z = x². A negative z gives the hyperbolic function, as with `cos` and `atan_ratio`."""
    return series(-z, lambda n: ONE / (2 * n * (2 * n + 1)))


def cos(z: Decimal) -> Decimal:
    return series(-z, lambda n: ONE / (2 * n * (2 * n - 1)))


def asin_ratio(z: Decimal) -> Decimal:
    return series(z, lambda n: Decimal((2 * n - 1) ** 2) / (2 * n * (2 * n + 1)))


def atan_ratio(z: Decimal) -> Decimal:
    return series(z / (1 + z), lambda n: Decimal(2 * n) / (2 * n + 1)) / (1 + z)


PI = 4 * atan_ratio(ONE)


def erf_ratio(z: Decimal) -> Decimal:
    return 2 / PI.sqrt() * series(-z, lambda n: Decimal(2 * n - 1) / (n * (2 * n + 1)))


def erfc_fourth_root(u: Decimal) -> Decimal:
    return (1 - (1 + u) * erf_ratio((1 + u) ** 2)).sqrt().sqrt()


def bernoulli_numbers(count: int) -> list[Decimal]:
    """B(2), B(4) and so on."""
    numbers = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        numbers.append(-sum((math.comb(n + 1, k) * b for k, b in enumerate(numbers)), Fraction(0)) / (n + 1))
    return [Decimal(b.numerator) / b.denominator for b in numbers[2::2]]


BERNOULLI = bernoulli_numbers(16)
SHIFT = 60
"""The gamma functions are evaluated this far to the right, where their asymptotic series are accurate enough."""


def lgamma(x: Decimal) -> Decimal:
    y = x + SHIFT
    tail = sum(b / (2 * k * (2 * k - 1) * y ** (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1))
    product = math.prod((x + k for k in range(SHIFT)), start=ONE)
    return (y - ONE / 2) * y.ln() - y + (2 * PI).ln() / 2 + tail - product.ln()


def digamma(x: Decimal) -> Decimal:
    y = x + SHIFT
    tail = sum(b / (2 * k * y ** (2 * k)) for k, b in enumerate(BERNOULLI, 1))
    return y.ln() - 1 / (2 * y) - tail - sum(1 / (x + k) for k in range(SHIFT))


def digamma_root() -> Decimal:
    """The positive zero, by the secant method."""
    a, b = Decimal("1.46"), Decimal("1.47")
    while abs(a - b) > Decimal("1e-36"):
        a, b = b, b - digamma(b) * (b - a) / (digamma(b) - digamma(a))
    return b


DIGAMMA_ROOT = digamma_root()


def to_single(value: Decimal | float) -> float:
    return float(struct.unpack("f", struct.pack("f", float(value)))[0])


@dataclass(frozen=True)
class Fit:
    """Minimizes `weight * |target - polynomial|`, where the polynomial's first coefficients are `fixed`."""

    name: str
    meaning: str
    target: Function
    low: float
    high: tuple[float, float] | float
    terms: tuple[int, int]
    """For f32 and f64, fixed ones included."""
    fixed: tuple[int, ...] = ()
    weight: Callable[[Decimal], Decimal] = lambda target: 1 / target
    tail_only: bool = False
    """Whether the code applies the fixed coefficients itself."""
    refits: bool = True
    """Whether later coefficients make up for the rounding of earlier ones. For many terms around 0 that diverges."""


def solve(rows: list[list[Decimal]]) -> list[Decimal]:
    """Gauss-Jordan elimination of an augmented matrix."""
    for i in range(len(rows)):
        best = max(range(i, len(rows)), key=lambda r: abs(rows[r][i]))
        rows[i], rows[best] = rows[best], rows[i]
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [
            pivot if r == i else [a - row[i] * b for a, b in zip(row, pivot, strict=True)] for r, row in enumerate(rows)
        ]
    return [row[-1] for row in rows]


def horner(coefficients: list[Decimal], x: Decimal) -> Decimal:
    total = Decimal(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def remez(xs: list[Decimal], ys: list[Decimal], weights: list[Decimal], terms: int) -> list[Decimal]:
    """The exchange algorithm on a grid."""
    nodes = [(2 * i + 1) * len(xs) // (2 * terms + 2) for i in range(terms + 1)]
    while True:
        rows = [[xs[n] ** p for p in range(terms)] + [(-1) ** i / weights[n], ys[n]] for i, n in enumerate(nodes)]
        *coefficients, level = solve(rows)
        errors = [w * (y - horner(coefficients, x)) for x, y, w in zip(xs, ys, weights, strict=True)]
        sizes = [abs(error) for error in errors]
        if max(sizes) <= abs(level) * Decimal("1.01"):
            return coefficients
        large = [n for n, size in enumerate(sizes) if size >= abs(level) * Decimal("0.999")]
        nodes = [max(run, key=sizes.__getitem__) for _, run in groupby(large, key=lambda n: errors[n] > 0)]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)


def derive(fit: Fit, terms: int, high: float, rounding: Callable[[Decimal], float]) -> list[float]:
    """Rounds one coefficient at a time, and refits the rest to make up for it."""
    fractions = ((1 - math.cos(math.pi * (i + 0.5) / GRID_POINTS)) / 2 for i in range(GRID_POINTS))
    xs = [Decimal(fit.low + (high - fit.low) * fraction) for fraction in fractions]
    ys = [fit.target(x) for x in xs]
    weights = [fit.weight(y) for y in ys]
    coefficients: list[float] = []
    known = fit.fixed if fit.refits else [rounding(exact) for exact in remez(xs, ys, weights, terms)]
    for i in range(terms):
        coefficient = known[i] if i < len(known) else rounding(remez(xs, ys, weights, terms - i)[0])
        coefficients.append(float(coefficient))
        ys = [(y - Decimal(coefficient)) / x for x, y in zip(xs, ys, strict=True)]
        weights = [w * abs(x) for x, w in zip(xs, weights, strict=True)]
    error = float(max(abs(y) * w for y, w in zip(ys, weights, strict=True)))
    print(f"{fit.name:<12}{terms:3} terms {error * 2 ** (23 if rounding is to_single else 52):10.4f}", file=sys.stderr)
    return coefficients[len(fit.fixed) :] if fit.tail_only else coefficients


def odd(name: str, function: str, ratio: Function, high: tuple[float, float] | float, terms: tuple[int, int]) -> Fit:
    """Fits an odd function with slope 1, given `ratio(x²) = function(x) / x`."""
    return Fit(
        name, f"{function}(x) = x + x³ P(x²)", ratio, 0, high, (terms[0] + 1, terms[1] + 1), (1,), tail_only=True
    )


def atanh_ratio(z: Decimal) -> Decimal:
    return atan_ratio(-z)


ATANH_LIMIT = 0.1716**2
FITS = [
    Fit("EXP", "exp(x) = P(x)", Decimal.exp, -0.3467, 0.3467, (7, 12), (1, 1)),
    Fit("EXP2", "2ˣ = P(x)", lambda x: (x * LN_2).exp(), -0.5, 0.5, (7, 12), (1,)),
    Fit(
        "EXPM1", "exp(x) = 1 + x + x² P(x)", lambda x: (x.exp() - 1) / x, -0.3467, 0.3467, (6, 12), (1,), tail_only=True
    ),
    odd("SINH", "sinh", lambda z: sin_ratio(-z), 1, (3, 7)),
    odd("TANH", "tanh", lambda z: sin_ratio(-z) / cos(-z), 0.1734**2, (3, 6)),
    Fit(
        "LOG", "2 atanh(x) = 2x + x³ P(x²)", lambda z: 2 * atanh_ratio(z), 0, ATANH_LIMIT, (4, 8), (2,), tail_only=True
    ),
    # With these two ranges, each way of rounding gives an f32 sine that is 1 at π/2 and nowhere more, with no clamp.
    odd("SIN", "sin", sin_ratio, (1.59**2, 0.786**2), (4, 6)),
    odd("FUSED_SIN", "sin", sin_ratio, (1.625**2, 0.786**2), (4, 6)),
    Fit("COT", "x cot(x) = P(x²)", lambda z: cos(z) / sin_ratio(z), 0, (0.8**2, 0.786**2), (5, 10), (1,)),
    odd("ASIN", "asin", asin_ratio, 0.25, (5, 12)),
    odd("ATAN", "atan", atan_ratio, 1, (8, 20)),
    Fit("ERF", "erf(x) = x + x P(x²)", lambda z: erf_ratio(z) - 1, 0, 1, (7, 12), weight=lambda y: 1 / (1 + y)),
    # The floor under the weight keeps the far end small enough that erf saturates to 1.
    Fit("ERFC", "erfc(1 + x) = P(x)⁴", erfc_fourth_root, 0, (3, 5), (8, 21), weight=lambda y: 4 * y**3 + y / 1000),
    Fit("CBRT", "cbrt(x) = P(x), roughly", lambda x: x ** (ONE / 3), 0.35, 2.83, (6, 6)),
]
# Evaluated in f64 only, each with one number of terms.
F64_FITS = [
    Fit("COS", "cos(x) = P(x²)", cos, 0, 0.786**2, (8, 8), (1,)),
    Fit(
        "POW_LOG2",
        "2 atanh(x) / ln(2) = x P(x²), for `f32` powers",
        lambda z: 2 * atanh_ratio(z) / LN_2,
        0,
        ATANH_LIMIT,
        (5, 5),
    ),
    Fit("POW_EXP2", "2ˣ = P(x), for `f32` powers", lambda x: (x * LN_2).exp(), -0.5, 0.5, (7, 7), (1,)),
    Fit(
        "POW_ATANH",
        "atanh(x) = x + x³ / 3 + x⁵ P(x²), for `f64` powers",
        lambda z: (atanh_ratio(z) - 1 - z / 3) / z**2,
        0,
        ATANH_LIMIT,
        (8, 8),
    ),
    Fit("LGAMMA", "lgamma(2 + x) = x P(x)", lambda x: lgamma(2 + x) / x, -0.75, 0.25, (20, 20), refits=False),
    Fit(
        "DIGAMMA",
        "digamma(3/2 + x) = (3/2 + x - root) P(x)",
        lambda x: digamma(x + ONE * 3 / 2) / (x + ONE * 3 / 2 - DIGAMMA_ROOT),
        -0.5,
        0.5,
        (22, 22),
        refits=False,
    ),
]


def pieces(value: Decimal, fraction_bits: list[int]) -> list[float]:
    """Splits a number into positive parts that end at the given bits after the point, and the rest."""
    parts = []
    for bits in fraction_bits:
        parts.append(math.floor(value * 2**bits) / 2**bits)
        value -= Decimal(parts[-1])
    return [*parts, float(value)]


def single_literals(values: list[float]) -> str:
    """The shortest decimals that round to the same f32 values."""
    spellings = ([float(f"{value:.{digits}e}") for digits in range(9)] for value in values)
    return str(
        [next(s for s in options if to_single(s) == to_single(v)) for v, options in zip(values, spellings, strict=True)]
    )


def print_table(name: str, meaning: str, single: list[float], double: list[float]) -> None:
    print(f"\n/// {meaning}.")
    print(f"pub(super) const {name}: Table = Table {{ single: &{single_literals(single)}, double: &{double} }};")


def print_list(name: str, meaning: str, values: list[float]) -> None:
    print(f"\n/// {meaning}.\npub(super) const {name}: &[f64] = &{values};")


def main() -> None:
    print("//! Generated by `scripts/fit_polynomials.py`. Polynomials start with the constant term.\n")
    print("#![allow(clippy::approx_constant)]\n\nuse super::Table;")
    for fit in FITS + F64_FITS:
        highs = fit.high if isinstance(fit.high, tuple) else (fit.high, fit.high)
        double = derive(fit, fit.terms[1], highs[1], float)
        if fit in F64_FITS:
            print_list(fit.name, fit.meaning, double)
        else:
            print_table(fit.name, fit.meaning, derive(fit, fit.terms[0], highs[0], to_single), double)
    print_table(
        "LN_2_PARTS", "ln(2); the first part times an exponent is exact", pieces(LN_2, [15]), pieces(LN_2, [41])
    )
    print_table(
        "HALF_PI_PARTS",
        "π/2, for fused steps in `f32` and any in `f64`",
        pieces(PI / 2, [23, 47]),
        pieces(PI / 2, [26, 53, 86]),
    )
    print_list("WIDE_HALF_PI_PARTS", "π/2, for reducing an `f32` in `f64`", pieces(PI / 2, [32]))
    print_list("DIGAMMA_ROOT_PARTS", "The positive zero of digamma, less one", pieces(DIGAMMA_ROOT - 1, [53]))
    print_list("BERNOULLI", "The Bernoulli numbers B(2), B(4) and so on", [float(b) for b in BERNOULLI[:9]])


if __name__ == "__main__":
    main()

//! Sums of loop variables, run-time values, quotients and remainders, kept in a simplest form.
//!
//! An index under a `pad` can stray far outside its array, where its value no longer matters. So coefficients wrap
//! and bounds saturate, instead of overflowing.

use std::fmt;
use std::ops::{Add, BitOr, Mul};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

/// A loop variable, which takes the values `0..extent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variable {
    pub id: u8,
    pub extent: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableSet(u64);

impl VariableSet {
    /// How many variables one kernel may have.
    pub const CAPACITY: usize = 64;

    pub fn of(variables: &[Variable]) -> Self {
        Self(variables.iter().fold(0, |set, variable| set | 1 << variable.id))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, variable: Variable) -> bool {
        self.0 >> variable.id & 1 == 1
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn ids(self) -> impl Iterator<Item = usize> {
        let remaining = |set: u64| (set != 0).then_some(set);
        std::iter::successors(remaining(self.0), move |set| remaining(set & (set - 1)))
            .map(|set| set.trailing_zeros() as usize)
    }
}

impl BitOr for VariableSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A part of a sum. None is ever negative, and nor is what a `Div` or `Mod` divides.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    Variable(Variable),
    /// A value that is read at run time and clamped to `0..=max`. The caller gives `key` its meaning.
    Symbol {
        key: u32,
        max: i64,
        variables: VariableSet,
    },
    Div(Arc<Index>, i64),
    Mod(Arc<Index>, i64),
}

impl Atom {
    pub fn variables(&self) -> VariableSet {
        match self {
            Self::Variable(variable) => VariableSet::of(&[*variable]),
            Self::Symbol { variables, .. } => *variables,
            Self::Div(dividend, _) | Self::Mod(dividend, _) => dividend.variables(),
        }
    }

    fn bounds(&self) -> (i64, i64) {
        match self {
            Self::Variable(variable) => (0, variable.extent - 1),
            Self::Symbol { max, .. } => (0, *max),
            Self::Div(dividend, divisor) => {
                let (min, max) = dividend.bounds();
                (min / divisor, max / divisor)
            }
            Self::Mod(_, divisor) => (0, divisor - 1),
        }
    }
}

/// `constant + Σ coefficient * atom`, with the atoms sorted and no coefficient zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    terms: SmallVec<[(Atom, i64); 2]>,
    constant: i64,
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        match atom.bounds() {
            (min, max) if min == max => Self::from(min),
            _ => Self { terms: smallvec![(atom, 1)], constant: 0 },
        }
    }
}

impl From<Variable> for Index {
    fn from(variable: Variable) -> Self {
        Atom::Variable(variable).into()
    }
}

impl From<i64> for Index {
    fn from(constant: i64) -> Self {
        Self { terms: SmallVec::new(), constant }
    }
}

impl Index {
    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    pub fn constant(&self) -> i64 {
        self.constant
    }

    /// The coefficient of `variable` as a term of its own.
    pub fn coefficient(&self, variable: Variable) -> i64 {
        self.terms.iter().find(|(atom, _)| *atom == Atom::Variable(variable)).map_or(0, |term| term.1)
    }

    /// Whether this is a sum of loop variables and nothing else.
    pub fn is_affine(&self) -> bool {
        self.terms.iter().all(|(atom, _)| matches!(atom, Atom::Variable(_)))
    }

    /// Inclusive bounds on the value.
    pub fn bounds(&self) -> (i64, i64) {
        let (mut min, mut max) = (i128::from(self.constant), i128::from(self.constant));
        for (atom, coefficient) in &self.terms {
            let (low, high) = atom.bounds();
            let [low, high] = [low, high].map(|bound| i128::from(bound) * i128::from(*coefficient));
            (min, max) = (min.saturating_add(low.min(high)), max.saturating_add(low.max(high)));
        }
        let narrow = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        (narrow(min), narrow(max))
    }

    pub fn is_within(&self, size: i64) -> bool {
        let (min, max) = self.bounds();
        min >= 0 && max < size
    }

    /// Visits every atom, those inside quotients and remainders included.
    pub fn visit<'a>(&'a self, visitor: &mut impl FnMut(&'a Atom)) {
        for (atom, _) in &self.terms {
            visitor(atom);
            if let Atom::Div(dividend, _) | Atom::Mod(dividend, _) = atom {
                dividend.visit(visitor);
            }
        }
    }

    pub fn variables(&self) -> VariableSet {
        self.terms.iter().fold(VariableSet::default(), |all, (atom, _)| all | atom.variables())
    }

    /// How far this moves when `variable` moves by one, if that is always the same.
    pub fn stride_along(&self, variable: Variable) -> Option<i64> {
        let is_regular =
            |(atom, _): &(Atom, i64)| matches!(atom, Atom::Variable(_)) || !atom.variables().contains(variable);
        self.terms.iter().all(is_regular).then(|| self.coefficient(variable))
    }

    /// Whether 32 bits are enough to compute this, with a margin for the lanes or threads past the end of a loop.
    pub fn is_small(&self) -> bool {
        let (min, max) = self.bounds();
        let has_small_parts = |(atom, _): &(Atom, i64)| match atom {
            Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) => dividend.is_small() && *divisor < 1 << 30,
            Atom::Symbol { .. } | Atom::Variable(_) => true,
        };
        min > -(1 << 30) && max < 1 << 30 && self.terms.iter().all(has_small_parts)
    }

    /// Replaces the variables and symbols for which `replacement` has a value, and simplifies.
    pub fn substitute(&self, replacement: &impl Fn(&Atom) -> Option<Index>) -> Self {
        self.terms.iter().fold(Self::from(self.constant), |sum, (atom, coefficient)| {
            let value = match atom {
                Atom::Div(dividend, divisor) => dividend.substitute(replacement).div_floor(*divisor),
                Atom::Mod(dividend, divisor) => dividend.substitute(replacement).rem_floor(*divisor),
                _ => replacement(atom).unwrap_or_else(|| atom.clone().into()),
            };
            sum + value * *coefficient
        })
    }

    /// Writes `self` as `divisor * quotient + rest`, with the least value of `rest` in `0..divisor`.
    fn separate(&self, divisor: i64) -> (Self, Self) {
        let (mut quotient, mut rest) = (Self::default(), Self::from(self.constant));
        for (atom, coefficient) in &self.terms {
            match coefficient % divisor {
                0 => quotient.terms.push((atom.clone(), coefficient / divisor)),
                _ => rest.terms.push((atom.clone(), *coefficient)),
            }
        }
        quotient.constant = rest.bounds().0.div_euclid(divisor);
        rest.constant = rest.constant.wrapping_sub(quotient.constant.wrapping_mul(divisor));
        (quotient, rest)
    }

    /// Finds a factor of `divisor` such that `self` is `factor * high + low`, with `low` in `0..factor`.
    fn factor_out(&self, divisor: i64) -> Option<(i64, Self, Self)> {
        let factors = self.terms.iter().map(|(_, coefficient)| gcd(*coefficient, divisor));
        factors.filter(|&factor| factor > 1).find_map(|factor| {
            let (high, low) = self.separate(factor);
            low.is_within(factor).then_some((factor, high, low))
        })
    }

    /// Division by a positive number, rounding down.
    pub fn div_floor(&self, divisor: i64) -> Self {
        let (quotient, rest) = self.separate(divisor);
        if rest.is_within(divisor) {
            return quotient;
        }
        if let Some((factor, high, _)) = rest.factor_out(divisor) {
            return quotient + high.div_floor(divisor / factor);
        }
        quotient
            + match (&rest.terms[..], rest.constant) {
                ([(Atom::Div(inner, first), 1)], 0) => inner.div_floor(first.saturating_mul(divisor)),
                ([(Atom::Mod(inner, modulus), 1)], 0) if modulus % divisor == 0 => {
                    inner.div_floor(divisor).rem_floor(modulus / divisor)
                }
                _ => Atom::Div(Arc::new(rest), divisor).into(),
            }
    }

    /// The remainder of [`Self::div_floor`].
    pub fn rem_floor(&self, divisor: i64) -> Self {
        let (_, rest) = self.separate(divisor);
        if rest.is_within(divisor) {
            return rest;
        }
        if let Some((factor, high, low)) = rest.factor_out(divisor) {
            return high.rem_floor(divisor / factor) * factor + low;
        }
        match (&rest.terms[..], rest.constant) {
            ([(Atom::Mod(inner, modulus), 1)], 0) if modulus % divisor == 0 => inner.rem_floor(divisor),
            _ => Atom::Mod(Arc::new(rest), divisor).into(),
        }
    }

    fn add_term(&mut self, atom: Atom, coefficient: i64) {
        match self.terms.binary_search_by(|term| term.0.cmp(&atom)) {
            Ok(at) if self.terms[at].1.wrapping_add(coefficient) == 0 => drop(self.terms.remove(at)),
            Ok(at) => self.terms[at].1 = self.terms[at].1.wrapping_add(coefficient),
            Err(at) => self.terms.insert(at, (atom, coefficient)),
        }
    }

    /// Undoes a split into digits, `x / d * d + x % d`, which is what a reshape and its inverse leave.
    fn recombined(mut self) -> Self {
        for at in 0..self.terms.len() {
            let (Atom::Mod(dividend, divisor), coefficient) = self.terms[at].clone() else { continue };
            let quotient = dividend.div_floor(divisor);
            let ([(high, 1)], 0) = (&quotient.terms[..], quotient.constant) else { continue };
            let Some(scaled) = coefficient.checked_mul(divisor) else { continue };
            if self.terms.contains(&(high.clone(), scaled)) {
                self.terms.remove(at);
                self.terms.retain(|term| term.0 != *high);
                return self + Arc::unwrap_or_clone(dividend) * coefficient;
            }
        }
        self
    }
}

/// The greatest common divisor, which is never negative.
pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl Add for Index {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self.constant = self.constant.wrapping_add(other.constant);
        for (atom, coefficient) in other.terms {
            self.add_term(atom, coefficient);
        }
        self.recombined()
    }
}

impl Add<i64> for Index {
    type Output = Self;

    fn add(self, other: i64) -> Self {
        Self { constant: self.constant.wrapping_add(other), terms: self.terms }
    }
}

impl Mul<i64> for Index {
    type Output = Self;

    fn mul(mut self, factor: i64) -> Self {
        self.constant = self.constant.wrapping_mul(factor);
        self.terms.retain(|term| {
            term.1 = term.1.wrapping_mul(factor);
            term.1 != 0
        });
        self
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (atom, coefficient) in &self.terms {
            match atom {
                Atom::Variable(variable) => write!(f, "i{}", variable.id)?,
                Atom::Symbol { key, max, .. } => write!(f, "clamp(n{key}, {max})")?,
                Atom::Div(dividend, divisor) => write!(f, "({dividend})/{divisor}")?,
                Atom::Mod(dividend, divisor) => write!(f, "({dividend})%{divisor}")?,
            }
            write!(f, "*{coefficient} + ")?;
        }
        write!(f, "{}", self.constant)
    }
}

//! The symbolic size of a dimension, as JAX spells it.

use std::fmt;

use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::limits::check_nesting;

/// The size of a dimension: a number, or an expression in dimension variables, such as `2*b + 1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size(String);

impl Size {
    pub(crate) fn new(spelling: impl ToString) -> Self {
        Self(spelling.to_string())
    }

    /// The size, unless it depends on a variable.
    pub fn constant(&self) -> Option<usize> {
        self.0.parse().ok()
    }

    /// Checks the syntax, and reports each use of a variable.
    pub(crate) fn visit_variables<'a>(&'a self, visit: &mut impl FnMut(&'a str)) -> Result<()> {
        self.read(&mut |name| {
            visit(name);
            None
        })
        .map(drop)
    }

    pub(crate) fn evaluate(&self, value_of: impl Fn(&str) -> Option<usize>) -> Result<usize> {
        let value = self.read(&mut |name| value_of(name)?.try_into().ok())?.and_then(|value| value.try_into().ok());
        value.ok_or_else(|| {
            Error::new(ErrorKind::Sizes, format_args!("`{self}` is negative, too large or undefined for these sizes"))
        })
    }

    fn read<'a>(&'a self, variable: &mut dyn FnMut(&'a str) -> Option<i64>) -> Result<Option<i64>> {
        let mut reader = Reader { rest: &self.0, variable, depth: 0 };
        let value = reader.sum().and_then(|value| reader.expect_end().map(|()| value));
        value.map_err(|error| error.within(format_args!("the size `{self}`")))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Evaluates an expression as it parses it. A value is `None` if it overflows, divides by zero or uses an unknown.
struct Reader<'a, 'v> {
    rest: &'a str,
    variable: &'v mut dyn FnMut(&'a str) -> Option<i64>,
    depth: usize,
}

impl Reader<'_, '_> {
    fn eat(&mut self, symbol: char) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: char) -> Result<()> {
        ensure!(self.eat(symbol), "expected `{symbol}`");
        Ok(())
    }

    fn expect_end(&self) -> Result<()> {
        ensure!(self.rest.trim_start().is_empty(), "expected an operator");
        Ok(())
    }

    fn sum(&mut self) -> Result<Option<i64>> {
        let mut sum = if self.rest.trim_start().starts_with('-') { Some(0) } else { self.product()? };
        loop {
            let operator = match () {
                () if self.eat('+') => i64::checked_add,
                () if self.eat('-') => i64::checked_sub,
                () => return Ok(sum),
            };
            sum = sum.zip(self.product()?).and_then(|(sum, term)| operator(sum, term));
        }
    }

    fn product(&mut self) -> Result<Option<i64>> {
        let mut product = Some(1i64);
        loop {
            let mut factor = self.factor()?;
            if self.eat('^') {
                factor = factor.zip(self.factor()?).and_then(|(base, power)| base.checked_pow(power.try_into().ok()?));
            }
            product = product.zip(factor).and_then(|(product, factor)| product.checked_mul(factor));
            if !self.eat('*') {
                return Ok(product);
            }
        }
    }

    fn factor(&mut self) -> Result<Option<i64>> {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        ensure!(!word.is_empty(), "expected a number or a name");
        if word.starts_with(|first: char| first.is_ascii_digit()) {
            return Ok(word.parse().ok());
        }
        if !self.eat('(') {
            return Ok((self.variable)(word));
        }
        let function: fn(i64, i64) -> Option<i64> = match word {
            "floordiv" => floor_divide,
            "mod" => |a, b| a.checked_sub(floor_divide(a, b)?.checked_mul(b)?),
            "max" => |a, b| Some(a.max(b)),
            "min" => |a, b| Some(a.min(b)),
            _ => bail!("the function `{word}` is unknown"),
        };
        self.depth += 1;
        check_nesting(self.depth)?;
        let (first, (), second, ()) = (self.sum()?, self.expect(',')?, self.sum()?, self.expect(')')?);
        self.depth -= 1;
        Ok(first.zip(second).and_then(|(first, second)| function(first, second)))
    }
}

/// Rounds towards minus infinity, as Python does.
fn floor_divide(dividend: i64, divisor: i64) -> Option<i64> {
    let quotient = dividend.checked_div(divisor)?;
    Some(quotient - i64::from(dividend % divisor != 0 && (dividend < 0) != (divisor < 0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evaluates_as_python_does() {
        let at_seven = |text: &str| Size::new(text).evaluate(|name| (name == "b").then_some(7)).ok();
        assert_eq!(at_seven("2*b^2 + 3*b - 1"), Some(118));
        assert_eq!(at_seven("- floordiv(- b, 2)"), Some(4));
        assert_eq!(at_seven("mod(- b, 4) + max(b, 9)*min(b, 2)"), Some(19));
        for undefined in ["b - 8", "floordiv(b, 0)", "b^99", "c", "b b", "mod(b)", ""] {
            assert_eq!(at_seven(undefined), None, "{undefined}");
        }
    }
}

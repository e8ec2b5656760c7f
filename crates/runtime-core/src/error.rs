//! Why a program is refused at load.

/// What is wrong with a thunk or an object. The caller, which knows its name, turns this into an error for the user.
#[derive(Debug)]
pub struct Invalid(pub String);

impl Invalid {
    /// Names the thunk that the reason is about.
    pub fn of_thunk(self, name: &str) -> InvalidThunk {
        InvalidThunk { thunk: name.to_owned(), reason: self.0 }
    }
}

impl<E: std::error::Error> From<E> for Invalid {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("thunk {thunk:?} is invalid: {reason}")]
pub struct InvalidThunk {
    thunk: String,
    reason: String,
}

/// Formats an [`Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Invalid(format!($($message)*)) };
}

/// Returns an [`Invalid`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::invalid!($($message)*));
        }
    };
}

/// Larger than any address space, and small enough that sums and small multiples of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 52;

/// Multiplies sizes that come from a file, and refuses a product that later arithmetic could overflow.
pub fn checked_product(factors: impl IntoIterator<Item = usize>) -> Result<usize, Invalid> {
    let product = factors.into_iter().try_fold(1, usize::checked_mul);
    product.filter(|&product| product <= MAX_SIZE).ok_or_else(|| invalid!("a size is too large"))
}

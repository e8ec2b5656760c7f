//! A kernel: a flat list of typed SSA instructions with structured control flow.
//!
//! Vectors are explicit, and LLVM only selects instructions for them. A loop runs at least once, so a value defined
//! inside it may be used after it. A value defined inside an `If` leaves it only through `Merge`.

use std::fmt;

/// Integers have no sign; their operations do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    I8,
    I16,
    I32,
    I64,
    F32,
    F64,
}

impl Scalar {
    pub fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::I8 => 8,
            Self::I16 => 16,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// The narrowest integer that holds `bits` bits in memory.
    pub fn integer(bits: u32) -> Self {
        match bits {
            0..=8 => Self::I8,
            9..=16 => Self::I16,
            17..=32 => Self::I32,
            _ => Self::I64,
        }
    }
}

/// A scalar if it has one lane, else a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub scalar: Scalar,
    pub lanes: u32,
}

/// The position of the instruction that defines a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// Of an integer or a float.
    Negate,
    /// Of a signed integer (the minimum stays itself) or a float.
    Abs,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    RoundEven,
    LeadingZeros,
    Popcount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// `Add`, `Subtract` and `Multiply` wrap on integers.
    Add,
    Subtract,
    Multiply,
    /// Of floats or signed integers. An integer division by zero, or one that overflows, is undefined.
    Divide,
    DivideUnsigned,
    /// Of floats (`fmod`) or signed integers, undefined where `Divide` is.
    Remainder,
    RemainderUnsigned,
    And,
    Or,
    Xor,
    /// A shift by the width of the type or more is poison, which `Select` may discard.
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    /// Of signed integers, or of floats, where NaN wins and -0 is below +0.
    Min,
    Max,
    MinUnsigned,
    MaxUnsigned,
    CopySign,
}

/// Of signed integers or floats unless named otherwise. Only `Ne` is true of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Predicate {
    Eq,
    Ne,
    Lt,
    Le,
    LtUnsigned,
    LeUnsigned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cast {
    /// The same bits as another type of the same width.
    Bits,
    /// Between any two types by value, with integers signed. Narrowing wraps an integer and rounds a float to
    /// nearest. A float is truncated to an integer, and is poison if that is out of range.
    Signed,
    /// The same, with integers unsigned. A true `Bool` becomes 1.
    Unsigned,
    /// From the bits of an `f16` in an `I16` to `F32`. Only for targets that have the instruction.
    FromHalf,
    /// From `F32` to the bits of the nearest `f16`. Only for targets that have the instruction.
    ToHalf,
}

/// Functions of a scalar that the CPU's runtime provides, for rare slow paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    Sin,
    Cos,
    Tan,
}

/// The range of work that a call of the kernel is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bound {
    Begin,
    End,
    ColumnBegin,
    ColumnEnd,
}

/// Where a GPU's thread is in its launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coordinate {
    Block,
    /// Within the block.
    Thread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Argument(usize),
    /// One of [`Function::locals_bytes`], which lives in registers if it is never indexed by a variable. On a GPU it is
    /// the shared memory of a block.
    Local(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pointer {
    pub memory: Memory,
    pub offset_bytes: usize,
}

/// Elements of memory. A scalar `index` names the first of consecutive lanes; a vector names each lane.
/// On a GPU, consecutive lanes start at a multiple of their size or of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub base: Pointer,
    pub index: ValueId,
    /// Only vectors have one. Lanes that are off touch no memory, and load as zero.
    pub mask: Option<ValueId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Inst {
    /// The same bits in every lane.
    Constant(u64),
    /// 0, 1, 2, …
    LaneIndex,
    /// On a GPU, the launch passes these as its scalars, in their order.
    Bound(Bound),
    Coordinate(Coordinate),
    Splat(ValueId),
    Unary(Unary, ValueId),
    Binary(Binary, ValueId, ValueId),
    /// Rounds once.
    Fma([ValueId; 3]),
    Compare(Predicate, ValueId, ValueId),
    /// The condition may be a scalar when the choices are vectors.
    Select([ValueId; 3]),
    Cast(Cast, ValueId),
    /// The listed lanes of two vectors, numbered as if they were joined; a scalar, from the first, if there is one.
    Shuffle([ValueId; 2], Box<[u32]>),
    /// Whether any lane is true.
    Any(ValueId),
    Library(Library, ValueId),
    /// The `I32` of the thread of this warp whose number differs in these bits. The whole warp must get here.
    Exchange(ValueId, u32),
    /// Waits for every thread of the block.
    Barrier,
    Load(Access),
    Store(Access, ValueId),
    /// Asks for the cache line of an element, which may lie outside its memory.
    Prefetch(Access),
    /// The ranges do not overlap.
    Copy {
        from: Pointer,
        to: Pointer,
        size_bytes: usize,
    },
    /// Opens a loop. Its `Carried` values follow at once.
    Loop,
    /// A loop variable, with its value in the first iteration.
    Carried(ValueId),
    /// Closes a loop, and runs it again with the `next` values if `condition` holds.
    Repeat {
        condition: ValueId,
        next: Box<[ValueId]>,
    },
    If(ValueId),
    EndIf,
    /// Follows `EndIf` at once.
    Merge {
        taken: ValueId,
        skipped: ValueId,
    },
}

/// Equal functions compile to equal code, which is how each distinct kernel is compiled once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub(crate) body: Vec<(Inst, Type)>,
    pub(crate) locals_bytes: Vec<usize>,
}

impl Function {
    /// The type of an instruction that yields no value means nothing.
    pub fn body(&self) -> &[(Inst, Type)] {
        &self.body
    }

    pub fn locals_bytes(&self) -> &[usize] {
        &self.locals_bytes
    }

    pub fn type_of(&self, value: ValueId) -> Type {
        self.body[value.index()].1
    }
}

impl fmt::Debug for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut depth = 1;
        for (index, (inst, Type { scalar, lanes })) in self.body.iter().enumerate() {
            depth -= usize::from(matches!(inst, Inst::Repeat { .. } | Inst::EndIf));
            write!(f, "{:1$}", "", 2 * depth)?;
            match inst {
                Inst::Loop | Inst::If(_) => depth += 1,
                Inst::Repeat { .. }
                | Inst::EndIf
                | Inst::Barrier
                | Inst::Store(..)
                | Inst::Prefetch(_)
                | Inst::Copy { .. } => {}
                _ if *lanes == 1 => write!(f, "v{index}: {scalar:?} = ")?,
                _ => write!(f, "v{index}: {scalar:?}x{lanes} = ")?,
            }
            writeln!(f, "{inst:?}")?;
        }
        Ok(())
    }
}

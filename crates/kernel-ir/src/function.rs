//! A kernel: a flat list of typed SSA instructions with structured control flow.
//!
//! Vectors are explicit, and LLVM only selects instructions for them. A loop runs at least once, so a value defined
//! inside it may be used after it. A value defined inside an `If` leaves it only through `Merge`.

use std::fmt;

/// The type of one lane. As in LLVM, an integer type is neither signed nor unsigned; the operations on it are.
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
    /// Negates an integer or a float.
    Negate,
    /// The magnitude of a float or a signed integer. The most negative integer stays as it is.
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
    /// Divides floats or signed integers. An integer division by zero, or one that overflows, is undefined.
    Divide,
    DivideUnsigned,
    /// The remainder of floats (`fmod`) or signed integers. It is undefined where `Divide` is.
    Remainder,
    RemainderUnsigned,
    And,
    Or,
    Xor,
    /// A shift by the width of the type or more is poison, which `Select` may discard.
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    /// `Min` and `Max` take signed integers or floats. For floats, a NaN wins, and -0 is less than +0.
    Min,
    Max,
    MinUnsigned,
    MaxUnsigned,
    CopySign,
}

/// A comparison of floats or, unless its name says otherwise, of signed integers. Only `Ne` is true for a NaN.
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
    /// Converts between any two types by value, treating integers as signed. Narrowing wraps an integer, and rounds a
    /// float to nearest. A float converts to an integer by truncation, and gives poison if it is out of range.
    Signed,
    /// Like `Signed`, but treats integers as unsigned. A true `Bool` becomes 1.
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

/// A type that a GPU's tensor cores multiply. The integers are summed in `I32`, and the others in `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixType {
    F16,
    BF16,
    /// An `f32` of which the lowest 13 bits are ignored.
    TF32,
    S8,
    U8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Argument(usize),
    /// One of [`Function::locals_bytes`], which lives in registers if it is never indexed by a variable. On a GPU it is
    /// the shared memory of a block.
    Local(usize),
    /// The memory that the CPU's runtime lends to each call of a kernel that asks for some.
    Scratch,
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
    /// Only a vector access can have a mask. Inactive lanes touch no memory, and load as zero.
    pub mask: Option<ValueId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Inst {
    /// The same bits in every lane.
    Constant(u64),
    /// A vector whose lanes hold their own numbers: 0, 1, 2, …
    LaneIndex,
    /// One end of the kernel's range of work. On a GPU these are the scalar arguments of the launch, in their order.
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
    /// A butterfly shuffle: the `I32` held by the thread of this warp whose number is this thread's XOR the given bits.
    /// Every thread of the warp must execute the instruction.
    Exchange(ValueId, u32),
    /// PTX's `mma`: a warp adds to 16 by 8 sums the product of 16 rows and 8 columns, which are each 32 bytes deep. The
    /// operands are this thread's four `I32` of the rows, its two of the columns, and its four sums. The result has the
    /// new sums in four lanes. Every thread of the warp must execute the instruction.
    MatrixProduct([MatrixType; 2], Box<[ValueId; 10]>),
    /// Waits for every thread of the block.
    Barrier,
    Load(Access),
    /// Loads consecutive lanes from an [address](Inst::Address), starting with the element whose index is the second operand.
    LoadAt(ValueId, ValueId),
    /// Loads a byte that another thread may change, so the load is made every time that it is reached.
    Poll(Pointer),
    Store(Access, ValueId),
    /// Prefetches the cache line of an element. The element may be out of bounds.
    Prefetch(Access),
    /// Copies bytes between two ranges that do not overlap.
    Copy {
        from: Pointer,
        to: Pointer,
        size_bytes: usize,
    },
    /// The address of a byte, as an `I64`.
    Address(Pointer),
    /// Calls the function of the CPU's runtime that has this name, with the address of its arguments.
    Primitive(&'static str, Pointer),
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
    /// A phi node: `taken` if the preceding `If` ran, and otherwise `skipped`. It must directly follow the `EndIf`.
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
    /// The instructions with the types of their values. The type is meaningless for an instruction that has no value.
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
                | Inst::Primitive(..)
                | Inst::Copy { .. } => {}
                _ if *lanes == 1 => write!(f, "v{index}: {scalar:?} = ")?,
                _ => write!(f, "v{index}: {scalar:?}x{lanes} = ")?,
            }
            writeln!(f, "{inst:?}")?;
        }
        Ok(())
    }
}

//! Parses PTX and interprets it, one warp at a time.
//!
//! A register is an array with a value for each of a warp's 32 lanes, so one interpreted
//! instruction does the work of 32 threads. Every value is kept zero-extended to 64 bits.

mod arithmetic;
mod decode;
mod launch;
mod memory;
mod parse;
mod registers;
#[cfg(test)]
mod tests;
mod tokens;
mod warp;

pub use launch::Launch;
pub use memory::Window;
pub use parse::parse;

use crate::code::Code;

const LANES: usize = 32;

/// One register of a warp.
type Lanes = [u64; LANES];

/// A set of lanes, with one bit for each.
type Mask = u32;

/// A register's index in a warp's registers.
type Slot = usize;

#[derive(Debug)]
pub struct Module {
    /// The `.version` of the PTX language, as major and minor.
    pub version: (u32, u32),
    pub kernels: Vec<Kernel>,
}

#[derive(Debug, Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies among the parameters' bytes.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// The most threads that a block may have, if the kernel sets a limit.
    pub max_threads: Option<u64>,
    shared_bytes: usize,
    code: Vec<Instruction>,
    slots: usize,
    /// The registers that are filled before a warp starts. Constants are among them, so that every
    /// operand is a register.
    presets: Vec<(Slot, Preset)>,
}

/// What ended a kernel early.
#[derive(Debug)]
pub struct Fault {
    pub code: Code,
    pub what: String,
}

impl Fault {
    fn new(code: Code, what: impl Into<String>) -> Self {
        Self { code, what: what.into() }
    }
}

#[derive(Debug)]
struct Instruction {
    operation: Operation,
    /// Only lanes in which this predicate has this value take part.
    guard: Option<(Slot, bool)>,
    reads: Vec<Slot>,
    writes: Vec<Slot>,
    /// The bits of a result that fit in its register.
    keep: u64,
    line: usize,
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    /// Reads four registers, of which the function may ignore some, and writes one.
    Compute(arithmetic::Function, Type),
    /// Reads the address, and writes a register for each element.
    Load(Access),
    /// Reads the address, then a register for each element.
    Store(Access),
    /// Reads the value, the lane, the bounds and the members. Writes the value, and may write
    /// whether its source was within the bounds.
    Shuffle(Shuffle),
    ReadTimer,
    Branch(usize),
    Barrier,
    Fence,
    Trap,
    Exit,
}

#[derive(Clone, Copy, Debug)]
struct Access {
    space: Space,
    element: Type,
    offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Space {
    Global,
    Shared,
    Parameter,
}

#[derive(Clone, Copy, Debug)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

/// A value that is known when a warp starts. The indices are those of the axes x, y and z.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Preset {
    Constant(u64),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Type {
    kind: Kind,
    bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The untyped `.b` types and predicates too.
    Unsigned,
    Signed,
    Float,
}

impl Type {
    const PREDICATE: Self = Self::unsigned(1);

    const fn unsigned(bits: u32) -> Self {
        Self { kind: Kind::Unsigned, bits }
    }

    /// Reads a name such as `u32`.
    fn parse(name: &str) -> Option<Self> {
        let kind = match name {
            "pred" => return Some(Self::PREDICATE),
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => Kind::Unsigned,
            "s8" | "s16" | "s32" | "s64" => Kind::Signed,
            "f32" => Kind::Float,
            _ => return None,
        };
        Some(Self { kind, bits: name[1..].parse().ok()? })
    }

    fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// Takes a value of this type from the low bits of `value`, and widens it as its sign asks.
    fn extend(self, value: u64) -> u64 {
        let unused = 64 - self.bits;
        match self.kind {
            Kind::Signed => ((value << unused) as i64 >> unused) as u64,
            _ => value & self.mask(),
        }
    }
}

/// The lanes of a mask, in order.
fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

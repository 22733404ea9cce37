//! Turns a statement into instructions, and refuses one that the interpreter does not know.

use super::arithmetic::{self, Function};
use super::registers::Registers;
use super::tokens::Result;
use super::{Access, Instruction, Kind, Operation, Preset, Shuffle, Slot, Space, Type};

/// These choose how an access is cached. The interpreter has no cache, and reads memory each time.
const CACHE_HINTS: [&str; 9] = ["ca", "cg", "cs", "cv", "lu", "nc", "wb", "wt", "volatile"];

const UNKNOWN: &str = "unknown instruction";
const WRONG_OPERANDS: &str = "unknown form of operands";

pub struct Statement<'a> {
    /// A predicate, and the value that it must have.
    pub guard: Option<(&'a str, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub line: usize,
}

pub enum Operand<'a> {
    Name(&'a str),
    Number(u64),
    /// `[base+offset]`
    Address(&'a str, u64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `value|predicate`
    Pair(&'a str, &'a str),
}

/// Appends the statement's instructions to `code`. The caller fills in a branch's target.
pub fn decode(
    statement: &Statement,
    registers: &mut Registers,
    code: &mut Vec<Instruction>,
) -> Result {
    let guard = match statement.guard {
        Some((name, wanted)) => Some((registers.register(name)?.0, wanted)),
        None => None,
    };
    let opcode: Vec<_> = statement.opcode.split('.').collect();
    Decoder { registers, code, guard, line: statement.line }.decode(&opcode, &statement.operands)
}

struct Decoder<'a> {
    registers: &'a mut Registers,
    code: &'a mut Vec<Instruction>,
    guard: Option<(Slot, bool)>,
    line: usize,
}

impl Decoder<'_> {
    fn decode(&mut self, opcode: &[&str], operands: &[Operand]) -> Result {
        use Operand::{Name, Number, Vector};

        match (opcode, operands) {
            (["ret" | "exit"], []) => self.control(Operation::Exit),
            (["trap"], []) => self.control(Operation::Trap),
            (["bra"] | ["bra", "uni"], [Name(_)]) => self.control(Operation::Branch(0)),
            (["bar", "sync"], [Number(0)]) => self.control(Operation::Barrier),
            (["membar", "cta" | "gl" | "sys"], []) => self.control(Operation::Fence),
            (["ld", modifiers @ ..], [values, address]) => self.load(modifiers, values, address),
            (["st", modifiers @ ..], [address, values]) => self.store(modifiers, address, values),
            (["shfl", "sync", mode, "b32"], [to, from @ ..]) => self.shuffle(mode, to, from),
            (["mov", "u64"], [to, Name("%globaltimer")]) => {
                let to = self.target(to, 64)?;
                self.emit(Operation::ReadTimer, Vec::new(), vec![to], 64)
            }
            (["mov", ty @ ("b32" | "b64")], [to, Vector(halves)]) => {
                let half = Type::unsigned(type_named(ty)?.bits / 2);
                let halves = self.sources(halves, &[half.bits; 2])?;
                self.compute(arithmetic::JOIN, half, to, 2 * half.bits, halves)
            }
            (["mov", ty @ ("b32" | "b64")], [Vector(halves), from]) if halves.len() == 2 => {
                let half = Type::unsigned(type_named(ty)?.bits / 2);
                let from = self.source(from, 2 * half.bits)?;
                self.compute(arithmetic::COPY, half, &halves[0], half.bits, vec![from])?;
                self.compute(arithmetic::HIGH_HALF, half, &halves[1], half.bits, vec![from])
            }
            // Generic addresses are global ones here, since no other space converts to them.
            (["cvta", "to", "global", "u64"] | ["cvta", "global", "u64"], _) => {
                self.decode(&["mov", "u64"], operands)
            }
            (["cvt", to_type, from_type], [to, from]) => {
                let (to_type, from_type) = (type_named(to_type)?, type_named(from_type)?);
                if to_type.kind == Kind::Float || from_type.kind == Kind::Float {
                    return Err(UNKNOWN.into());
                }
                // A conversion that narrows fills a wider register as the narrow type's sign asks.
                let narrower = if to_type.bits <= from_type.bits { to_type } else { from_type };
                let bits =
                    if to_type.bits <= from_type.bits { self.width(to)? } else { to_type.bits };
                let from = self.source(from, from_type.bits)?;
                self.compute(arithmetic::CONVERT, narrower, to, bits, vec![from])
            }
            ([name @ .., ty], [to, from @ ..]) => {
                let ty = type_named(ty)?;
                let signature = arithmetic::find(name, ty).ok_or(UNKNOWN)?;
                let from = self.sources(from, &signature.operands)?;
                self.compute(signature.function, ty, to, signature.result, from)
            }
            _ => Err(UNKNOWN.into()),
        }
    }

    fn control(&mut self, operation: Operation) -> Result {
        self.emit(operation, Vec::new(), Vec::new(), 64)
    }

    fn compute(
        &mut self,
        function: Function,
        ty: Type,
        to: &Operand,
        bits: u32,
        mut from: Vec<Slot>,
    ) -> Result {
        let to = self.target(to, bits)?;
        from.resize(4, from[0]);
        self.emit(Operation::Compute(function, ty), from, vec![to], bits)
    }

    fn load(&mut self, modifiers: &[&str], values: &Operand, address: &Operand) -> Result {
        let (access, base, values) = self.access(modifiers, address, values)?;
        // A load may fill a register that is wider than its type.
        let bits = self.width(&values[0])?.max(access.element.bits);
        let to = values.iter().map(|value| self.target(value, bits)).collect::<Result<_>>()?;
        self.emit(Operation::Load(access), vec![base], to, bits)
    }

    fn store(&mut self, modifiers: &[&str], address: &Operand, values: &Operand) -> Result {
        let (access, base, values) = self.access(modifiers, address, values)?;
        if access.space == Space::Parameter {
            return Err(UNKNOWN.into());
        }
        let mut from = self.sources(values, &vec![access.element.bits; values.len()])?;
        from.insert(0, base);
        self.emit(Operation::Store(access), from, Vec::new(), 64)
    }

    /// Returns the access, the slot of its base address, and an operand for each element.
    fn access<'o>(
        &mut self,
        modifiers: &[&str],
        address: &Operand,
        values: &'o Operand<'o>,
    ) -> Result<(Access, Slot, &'o [Operand<'o>])> {
        let (element, modifiers) = modifiers.split_last().ok_or(UNKNOWN)?;
        let element = Type::parse(element).filter(|ty| ty.bits >= 8).ok_or(UNKNOWN)?;
        let (mut space, mut count) = (Space::Global, 1);
        for &modifier in modifiers {
            match modifier {
                "global" => space = Space::Global,
                "shared" => space = Space::Shared,
                "param" => space = Space::Parameter,
                "v2" => count = 2,
                "v4" => count = 4,
                hint if CACHE_HINTS.contains(&hint) => {}
                _ => return Err(UNKNOWN.into()),
            }
        }
        let values = match values {
            Operand::Vector(values) => values,
            value => std::slice::from_ref(value),
        };
        match *address {
            Operand::Address(base, offset) if values.len() == count => {
                Ok((Access { space, element, offset }, self.registers.value(base)?, values))
            }
            _ => Err(WRONG_OPERANDS.into()),
        }
    }

    fn shuffle(&mut self, mode: &str, to: &Operand, from: &[Operand]) -> Result {
        let mode = match mode {
            "up" => Shuffle::Up,
            "down" => Shuffle::Down,
            "bfly" => Shuffle::Butterfly,
            "idx" => Shuffle::Index,
            _ => return Err(UNKNOWN.into()),
        };
        let to = match *to {
            Operand::Pair(value, in_bounds) => vec![
                self.target(&Operand::Name(value), 32)?,
                self.target(&Operand::Name(in_bounds), 1)?,
            ],
            _ => vec![self.target(to, 32)?],
        };
        let from = self.sources(from, &[32; 4])?;
        self.emit(Operation::Shuffle(mode), from, to, 32)
    }

    fn sources(&mut self, operands: &[Operand], widths: &[u32]) -> Result<Vec<Slot>> {
        if operands.len() != widths.len() {
            return Err(WRONG_OPERANDS.into());
        }
        operands.iter().zip(widths).map(|(operand, &bits)| self.source(operand, bits)).collect()
    }

    fn source(&mut self, operand: &Operand, bits: u32) -> Result<Slot> {
        match *operand {
            Operand::Name(name) => self.registers.value(name),
            Operand::Number(value) => {
                Ok(self.registers.preset(Preset::Constant(value & Type::unsigned(bits).mask())))
            }
            _ => Err(WRONG_OPERANDS.into()),
        }
    }

    /// The slot of a register that is to take a result of `bits` bits.
    fn target(&self, operand: &Operand, bits: u32) -> Result<Slot> {
        let Operand::Name(name) = operand else { return Err(WRONG_OPERANDS.into()) };
        match self.registers.register(name)? {
            (slot, width) if width == bits => Ok(slot),
            (_, width) => Err(format!("`{name}` has {width} bits, and the result has {bits}")),
        }
    }

    fn width(&self, operand: &Operand) -> Result<u32> {
        let Operand::Name(name) = operand else { return Err(WRONG_OPERANDS.into()) };
        Ok(self.registers.register(name)?.1)
    }

    fn emit(
        &mut self,
        operation: Operation,
        reads: Vec<Slot>,
        writes: Vec<Slot>,
        bits: u32,
    ) -> Result {
        let (guard, line, keep) = (self.guard, self.line, Type::unsigned(bits).mask());
        self.code.push(Instruction { operation, guard, reads, writes, keep, line });
        Ok(())
    }
}

fn type_named(name: &str) -> Result<Type> {
    Ok(Type::parse(name).ok_or(UNKNOWN)?)
}

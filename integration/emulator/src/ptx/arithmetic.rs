//! The instructions that compute one register from others.

use super::{Kind, Lanes, Type};

/// Takes operands that are zero-extended, and writes the bits of each result that are in `keep`.
pub type Function = fn(operands: &[&Lanes; 4], ty: Type, keep: u64, results: &mut Lanes);

/// Makes a [`Function`] from what it does in one lane, as a loop that the compiler can vectorise.
macro_rules! each_lane {
    (|$ty:pat_param, $($operand:ident),+| $result:expr) => {
        |operands: &[&Lanes; 4], $ty: Type, keep: u64, results: &mut Lanes| {
            let [$($operand,)+ ..] = *operands;
            for (lane, result) in results.iter_mut().enumerate() {
                $(let $operand = $operand[lane];)+
                let value: u64 = $result;
                *result = value & keep;
            }
        }
    };
}

pub const COPY: Function = each_lane!(|_, a| a);
/// Converts from the given type to any other integer type.
pub const CONVERT: Function = each_lane!(|ty, a| ty.extend(a));
/// Joins two halves of the given type.
pub const JOIN: Function = each_lane!(|ty, low, high| low | high << ty.bits);
pub const HIGH_HALF: Function = each_lane!(|ty, a| a >> ty.bits);

/// An instruction's function, with the widths in bits of its result and of its operands.
pub struct Signature {
    pub function: Function,
    pub result: u32,
    pub operands: Vec<u32>,
}

/// Finds an instruction by its opcode without the type, such as `["mul", "lo"]`.
pub fn find(name: &[&str], ty: Type) -> Option<Signature> {
    let n = ty.bits;
    let (function, result, operands): (Function, u32, &[u32]) = match (name, ty.kind) {
        (["mov"], _) => (COPY, n, &[n]),
        (["selp"], _) => (each_lane!(|_, a, b, c| if c != 0 { a } else { b }), n, &[n, n, 1]),
        (_, Kind::Float) => return floating_point(name),
        (["setp", relation], _) => (comparison(relation, ty)?, 1, &[n, n]),
        (["mul", "wide"], Kind::Unsigned) if n <= 32 => {
            (each_lane!(|_, a, b| narrow_product(a, b)), 2 * n, &[n, n])
        }
        (["mul", "wide"], _) if n <= 32 => {
            (each_lane!(|ty, a, b| product(ty, a, b) as u64), 2 * n, &[n, n])
        }
        (["mad", "wide"], _) if n <= 32 => {
            let function = each_lane!(|ty, a, b, c| (product(ty, a, b) as u64).wrapping_add(c));
            (function, 2 * n, &[n, n, 2 * n])
        }
        (["mad", "lo"], _) => {
            (each_lane!(|_, a, b, c| a.wrapping_mul(b).wrapping_add(c)), n, &[n, n, n])
        }
        (["neg"], _) => (each_lane!(|_, a| a.wrapping_neg()), n, &[n]),
        (["not"], _) => (each_lane!(|_, a| !a), n, &[n]),
        (["shl"], _) => (each_lane!(|_, a, by| a.unbounded_shl(by as u32)), n, &[n, 32]),
        (["shr"], Kind::Unsigned) => {
            (each_lane!(|_, a, by| a.unbounded_shr(by as u32)), n, &[n, 32])
        }
        (["shr"], _) => (each_lane!(|ty, a, by| (signed(ty, a) >> by.min(63)) as u64), n, &[n, 32]),
        (["shf", "l", "wrap"], _) if n == 32 => {
            (each_lane!(|_, low, high, by| (high << 32 | low) << (by & 31) >> 32), n, &[n, n, n])
        }
        (["shf", "r", "wrap"], _) if n == 32 => {
            (each_lane!(|_, low, high, by| (high << 32 | low) >> (by & 31)), n, &[n, n, n])
        }
        (["bfe"], Kind::Unsigned) => {
            let function = each_lane!(|_, a, at, len| a.unbounded_shr(at as u32 & 255) & ones(len));
            (function, n, &[n, 32, 32])
        }
        (["bfi"], _) => {
            let function = each_lane!(|_, field, base, at, len| insert(field, base, at, len));
            (function, n, &[n, n, 32, 32])
        }
        (["prmt"], _) if n == 32 => {
            (each_lane!(|_, low, high, picks| permute(high << 32 | low, picks)), n, &[n, n, n])
        }
        _ => (binary(name, ty)?, n, &[n, n]),
    };
    Some(Signature { function, result, operands: operands.to_vec() })
}

/// The integer instructions whose result and two operands all have one type.
fn binary(name: &[&str], ty: Type) -> Option<Function> {
    let narrow = ty.bits <= 32;
    Some(match (name, ty.kind) {
        (["add"], _) => each_lane!(|_, a, b| a.wrapping_add(b)),
        (["sub"], _) => each_lane!(|_, a, b| a.wrapping_sub(b)),
        (["and"], _) => each_lane!(|_, a, b| a & b),
        (["or"], _) => each_lane!(|_, a, b| a | b),
        (["xor"], _) => each_lane!(|_, a, b| a ^ b),
        (["mul", "lo"], _) if narrow => each_lane!(|_, a, b| narrow_product(a, b)),
        (["mul", "lo"], _) => each_lane!(|_, a, b| a.wrapping_mul(b)),
        (["mul", "hi"], Kind::Unsigned) if narrow => {
            each_lane!(|ty, a, b| narrow_product(a, b).wrapping_shr(ty.bits))
        }
        (["mul", "hi"], _) => each_lane!(|ty, a, b| (product(ty, a, b) >> ty.bits) as u64),
        (["min"], Kind::Unsigned) => each_lane!(|_, a, b| a.min(b)),
        (["max"], Kind::Unsigned) => each_lane!(|_, a, b| a.max(b)),
        (["min"], _) => each_lane!(|ty, a, b| signed(ty, a).min(signed(ty, b)) as u64),
        (["max"], _) => each_lane!(|ty, a, b| signed(ty, a).max(signed(ty, b)) as u64),
        // Dividing by zero gives an unspecified value, and no fault.
        (["div"], Kind::Unsigned) => each_lane!(|_, a, b| a.checked_div(b).unwrap_or(u64::MAX)),
        (["rem"], Kind::Unsigned) => each_lane!(|_, a, b| a.checked_rem(b).unwrap_or(u64::MAX)),
        _ => return None,
    })
}

fn comparison(relation: &str, ty: Type) -> Option<Function> {
    Some(match (relation, ty.kind) {
        ("eq", _) => each_lane!(|_, a, b| (a == b).into()),
        ("ne", _) => each_lane!(|_, a, b| (a != b).into()),
        ("lt", Kind::Unsigned) => each_lane!(|_, a, b| (a < b).into()),
        ("le", Kind::Unsigned) => each_lane!(|_, a, b| (a <= b).into()),
        ("gt", Kind::Unsigned) => each_lane!(|_, a, b| (a > b).into()),
        ("ge", Kind::Unsigned) => each_lane!(|_, a, b| (a >= b).into()),
        ("lt", _) => each_lane!(|ty, a, b| (signed(ty, a) < signed(ty, b)).into()),
        ("le", _) => each_lane!(|ty, a, b| (signed(ty, a) <= signed(ty, b)).into()),
        ("gt", _) => each_lane!(|ty, a, b| (signed(ty, a) > signed(ty, b)).into()),
        ("ge", _) => each_lane!(|ty, a, b| (signed(ty, a) >= signed(ty, b)).into()),
        _ => return None,
    })
}

fn floating_point(name: &[&str]) -> Option<Signature> {
    let (function, operands): (Function, usize) = match name {
        ["add"] | ["add", "rn"] => (each_lane!(|_, a, b| bits(float(a) + float(b))), 2),
        ["mul"] | ["mul", "rn"] => (each_lane!(|_, a, b| bits(float(a) * float(b))), 2),
        ["fma", "rn"] => (each_lane!(|_, a, b, c| bits(float(a).mul_add(float(b), float(c)))), 3),
        _ => return None,
    };
    Some(Signature { function, result: 32, operands: vec![32; operands] })
}

fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn bits(value: f32) -> u64 {
    value.to_bits().into()
}

fn signed(ty: Type, value: u64) -> i64 {
    ty.extend(value) as i64
}

/// The whole product of two unsigned values of at most 32 bits.
fn narrow_product(a: u64, b: u64) -> u64 {
    u64::from(a as u32).wrapping_mul(u64::from(b as u32))
}

/// The whole product of two values of any integer type.
fn product(ty: Type, a: u64, b: u64) -> u128 {
    match ty.kind {
        Kind::Signed => (i128::from(signed(ty, a)) * i128::from(signed(ty, b))) as u128,
        _ => u128::from(a) * u128::from(b),
    }
}

/// The mask of a bit field. Only the low byte of a field's length or position counts.
fn ones(len: u64) -> u64 {
    !u64::MAX.unbounded_shl(len as u32 & 255)
}

fn insert(field: u64, base: u64, at: u64, len: u64) -> u64 {
    let place = |value: u64| value.unbounded_shl(at as u32 & 255);
    base & !place(ones(len)) | place(field & ones(len))
}

/// Picks four of eight bytes, one by each hexadecimal digit. A digit's top bit asks for the byte's
/// sign instead.
fn permute(bytes: u64, picks: u64) -> u64 {
    let pick = |digit: u64| match bytes.to_le_bytes()[digit as usize & 7] {
        byte if digit & 8 == 0 => byte,
        byte => (byte as i8 >> 7) as u8,
    };
    u32::from_le_bytes([0, 4, 8, 12].map(|at| pick(picks >> at))).into()
}

//! The structure of a PTX module: its directives, declarations and statements.

use std::collections::HashMap;
use std::ops::Range;

use super::decode::{Operand, Statement, decode};
use super::registers::Registers;
use super::tokens::{Result, Tokens};
use super::{Kernel, Module, Operation, Type};

/// Parses a module. The error gives the line, and names what is wrong or unknown there.
pub fn parse(text: &str) -> Result<Module> {
    let mut tokens = Tokens::new(text);
    module(&mut tokens).map_err(|why| format!("line {}: {why}", tokens.line))
}

fn module(tokens: &mut Tokens) -> Result<Module> {
    tokens.expect(".version")?;
    let version = tokens.take()?.split_once('.');
    let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let version = version.ok_or("the version is not of the form 8.0")?;
    tokens.expect(".target")?;
    tokens.take()?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;

    let mut kernels = Vec::new();
    while !tokens.peek().is_empty() {
        match tokens.take()? {
            ".visible" => {}
            ".entry" => kernels.push(kernel(tokens)?),
            // The compiler emits constants that no kernel reads. Using one is an unknown name.
            ".global" => while tokens.take()? != ";" {},
            other => return Err(unknown_directive(other)),
        }
    }
    Ok(Module { version, kernels })
}

fn kernel(tokens: &mut Tokens) -> Result<Kernel> {
    let mut kernel = Kernel { name: tokens.take()?.to_owned(), ..Kernel::default() };
    let mut registers = Registers::default();
    let mut parameter_bytes = 0;
    tokens.expect("(")?;
    kernel.parameters = tokens.list(")", |tokens| {
        tokens.expect(".param")?;
        variable(tokens, &mut parameter_bytes, &mut registers)
    })?;
    loop {
        match tokens.take()? {
            "{" => break,
            ".maxntid" => {
                let mut threads = tokens.count()? as u64;
                while tokens.accept(",") {
                    threads = threads.saturating_mul(tokens.count()? as u64);
                }
                kernel.max_threads = Some(threads);
            }
            // These only guide the assembler's use of registers.
            ".minnctapersm" | ".maxnreg" => drop(tokens.count()?),
            other => return Err(unknown_directive(other)),
        }
    }
    body(tokens, &mut kernel, &mut registers)?;
    registers.pack(&mut kernel);
    Ok(kernel)
}

fn body(tokens: &mut Tokens, kernel: &mut Kernel, registers: &mut Registers) -> Result {
    let (mut labels, mut branches) = (HashMap::new(), Vec::new());
    loop {
        match tokens.take()? {
            "}" => break,
            ".reg" => declare_registers(tokens, registers)?,
            ".shared" => {
                variable(tokens, &mut kernel.shared_bytes, registers)?;
                tokens.expect(";")?;
            }
            ".pragma" => drop(tokens.list(";", Tokens::take)?),
            other if other.starts_with(['.', '{']) => return Err(unknown_directive(other)),
            label if tokens.accept(":") => {
                if labels.insert(label, kernel.code.len()).is_some() {
                    return Err(format!("the label `{label}` is defined twice"));
                }
            }
            first => {
                let statement = statement(first, tokens)?;
                decode(&statement, registers, &mut kernel.code)
                    .map_err(|why| format!("`{}`: {why}", statement.opcode))?;
                if let ("bra" | "bra.uni", [Operand::Name(label)]) =
                    (statement.opcode, &statement.operands[..])
                {
                    branches.push((kernel.code.len() - 1, *label));
                }
            }
        }
    }
    for (branch, label) in branches {
        let target = labels.get(label).ok_or_else(|| format!("unknown label `{label}`"))?;
        kernel.code[branch].operation = Operation::Branch(*target);
    }
    // A thread that reaches the closing brace ends.
    let end = Statement { guard: None, opcode: "ret", operands: Vec::new(), line: tokens.line };
    decode(&end, registers, &mut kernel.code)
}

/// Declares a parameter or a shared variable, and places it after the `used` bytes of its space.
fn variable(
    tokens: &mut Tokens,
    used: &mut usize,
    registers: &mut Registers,
) -> Result<Range<usize>> {
    let align = if tokens.accept(".align") { tokens.count()? } else { 1 };
    let element = declared_type(tokens)?.bytes();
    let name = tokens.take()?;
    let mut bytes = element;
    if tokens.accept("[") {
        bytes *= tokens.count()?;
        tokens.expect("]")?;
    }
    let start = used.next_multiple_of(align.max(element));
    *used = start + bytes;
    registers.declare_variable(name, start as u64);
    Ok(start..*used)
}

fn declare_registers(tokens: &mut Tokens, registers: &mut Registers) -> Result {
    let bits = declared_type(tokens)?.bits;
    tokens.list(";", |tokens| {
        let name = tokens.take()?;
        if !tokens.accept("<") {
            registers.declare(name.to_owned(), bits);
            return Ok(());
        }
        (0..tokens.count()?).for_each(|index| registers.declare(format!("{name}{index}"), bits));
        tokens.expect(">")
    })?;
    Ok(())
}

fn declared_type(tokens: &mut Tokens) -> Result<Type> {
    let name = tokens.take()?;
    name.strip_prefix('.').and_then(Type::parse).ok_or_else(|| format!("unknown type `{name}`"))
}

fn statement<'a>(first: &'a str, tokens: &mut Tokens<'a>) -> Result<Statement<'a>> {
    let (line, mut guard, mut opcode) = (tokens.line, None, first);
    if first == "@" {
        let wanted = !tokens.accept("!");
        guard = Some((tokens.take()?, wanted));
        opcode = tokens.take()?;
    }
    let operands = tokens.list(";", operand).map_err(|why| format!("`{opcode}`: {why}"))?;
    Ok(Statement { guard, opcode, operands, line })
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    if tokens.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
        return tokens.number().map(Operand::Number);
    }
    Ok(match tokens.take()? {
        "{" => Operand::Vector(tokens.list("}", operand)?),
        "[" => {
            let base = tokens.take()?;
            let offset = if tokens.accept("+") { tokens.number()? } else { 0 };
            tokens.expect("]")?;
            Operand::Address(base, offset)
        }
        name if tokens.accept("|") => Operand::Pair(name, tokens.take()?),
        name => Operand::Name(name),
    })
}

fn unknown_directive(name: &str) -> String {
    format!("unknown directive `{name}`")
}

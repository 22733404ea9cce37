//! Gives a kernel's registers, variables and constants their slots.

use std::collections::HashMap;

use super::tokens::Result;
use super::{Instruction, Kernel, Operation, Preset, Slot};

#[derive(Default)]
pub struct Registers {
    /// Each register's slot and its width in bits.
    declared: HashMap<String, (Slot, u32)>,
    /// Each variable's address within its own space.
    variables: HashMap<String, u64>,
    presets: HashMap<Preset, Slot>,
    slots: usize,
}

impl Registers {
    pub fn declare(&mut self, name: String, bits: u32) {
        self.declared.insert(name, (self.slots, bits));
        self.slots += 1;
    }

    pub fn declare_variable(&mut self, name: &str, address: u64) {
        self.variables.insert(name.to_owned(), address);
    }

    /// A declared register's slot and width.
    pub fn register(&self, name: &str) -> Result<(Slot, u32)> {
        self.declared.get(name).copied().ok_or_else(|| format!("unknown register `{name}`"))
    }

    /// The slot that holds a register, a special register or a variable's address.
    pub fn value(&mut self, name: &str) -> Result<Slot> {
        if let Some(&address) = self.variables.get(name) {
            return Ok(self.preset(Preset::Constant(address)));
        }
        match special(name) {
            Some(preset) => Ok(self.preset(preset)),
            None => Ok(self.register(name)?.0),
        }
    }

    pub fn preset(&mut self, preset: Preset) -> Slot {
        *self.presets.entry(preset).or_insert_with(|| {
            self.slots += 1;
            self.slots - 1
        })
    }

    /// Renumbers the slots so that temporaries share them. The compiler names thousands of
    /// registers, and a warp's would otherwise not fit in the processor's cache.
    pub fn pack(self, kernel: &mut Kernel) {
        let last_uses = temporaries(&kernel.code, self.slots);
        let (mut packed, mut free) = (vec![None; self.slots], Vec::new());
        for (at, instruction) in kernel.code.iter_mut().enumerate() {
            let mut ended = Vec::new();
            let guard = instruction.guard.iter_mut().map(|(slot, _)| slot);
            for slot in guard.chain(&mut instruction.reads).chain(&mut instruction.writes) {
                let last_use = last_uses[*slot];
                *slot = *packed[*slot].get_or_insert_with(|| {
                    last_use.and_then(|_| free.pop()).unwrap_or_else(|| {
                        kernel.slots += 1;
                        kernel.slots - 1
                    })
                });
                if last_use == Some(at) && !ended.contains(slot) {
                    ended.push(*slot);
                }
            }
            free.append(&mut ended);
        }
        let used = |(preset, slot): (Preset, Slot)| Some((packed[slot]?, preset));
        kernel.presets = self.presets.into_iter().filter_map(used).collect();
    }
}

/// For each slot that is a temporary, the instruction that uses it last. A temporary is written
/// before it is read, and no branch lands between its first use and its last.
fn temporaries(code: &[Instruction], slots: usize) -> Vec<Option<usize>> {
    let mut is_target = vec![false; code.len()];
    for instruction in code {
        if let Operation::Branch(target) = instruction.operation {
            is_target[target] = true;
        }
    }
    let (mut first_uses, mut last_uses) = (vec![None; slots], vec![None; slots]);
    let mut last_target = 0;
    for (at, instruction) in code.iter().enumerate() {
        if is_target[at] {
            last_target = at;
        }
        let guard = instruction.guard.iter().map(|(slot, _)| slot);
        let reads = guard.chain(&instruction.reads).map(|&slot| (slot, false));
        let writes = instruction.writes.iter().map(|&slot| (slot, instruction.guard.is_none()));
        for (slot, is_overwritten) in reads.chain(writes) {
            let (first, began_written) = *first_uses[slot].get_or_insert((at, is_overwritten));
            last_uses[slot] = (began_written && first >= last_target).then_some(at);
        }
    }
    last_uses
}

fn special(name: &str) -> Option<Preset> {
    if name == "%laneid" {
        return Some(Preset::Lane);
    }
    let (name, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match name {
        "%tid" => Some(Preset::Thread(axis)),
        "%ntid" => Some(Preset::BlockSize(axis)),
        "%ctaid" => Some(Preset::Block(axis)),
        "%nctaid" => Some(Preset::GridSize(axis)),
        _ => None,
    }
}

//! Runs one warp from one barrier to the next.
//!
//! Lanes that branch apart form separate paths. The path that is earliest in the code always runs
//! first, so paths meet again where their branches join.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, SystemTime};

use super::memory::{Accessors, Memory};
use super::{Fault, Instruction, LANES, Lanes, Mask, Operation, Shuffle, Slot, lanes_of};
use crate::code::Code;

/// A kernel that reads the timer is waiting for it, and need not take a processor to do so.
const TIMER_PAUSE: Duration = Duration::from_millis(1);

/// Some lanes, and the instruction that they run next.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
}

pub struct Warp<'a> {
    index: usize,
    pub registers: Vec<&'a mut Lanes>,
    /// Each result is made here, and then changes places with its register, which saves a copy.
    spare: &'a mut Lanes,
    /// The lanes that have not ended.
    live: Mask,
    ready: Vec<Path>,
    /// Paths that wait at a shuffle for its other members.
    at_shuffle: Vec<Path>,
    at_barrier: Vec<Path>,
}

impl<'a> Warp<'a> {
    /// `storage` has room for the kernel's slots and one more.
    pub fn new(index: usize, storage: &'a mut [Lanes]) -> Self {
        let (spare, registers) = storage.split_first_mut().expect("there is a spare register");
        let registers = registers.iter_mut().collect();
        let (ready, at_shuffle, at_barrier) = (Vec::new(), Vec::new(), Vec::new());
        Self { index, registers, spare, live: 0, ready, at_shuffle, at_barrier }
    }

    pub fn start(&mut self, lanes: Mask) {
        self.live = lanes;
        self.ready.push(Path { at: 0, lanes });
    }

    pub fn has_ended(&self) -> bool {
        self.live == 0
    }

    /// Runs until every lane has ended or reached a barrier. The next call goes on from there.
    pub fn run(
        &mut self,
        code: &[Instruction],
        memory: &mut Memory,
        abandoned: &dyn Fn() -> bool,
    ) -> Result<(), Fault> {
        self.ready.append(&mut self.at_barrier);
        while let Some(at) = self.ready.iter().map(|path| path.at).min() {
            if abandoned() {
                return Err(Fault::new(Code::LAUNCH_FAILED, "its context has failed"));
            }
            let mut path = Path { at, lanes: take(&mut self.ready, at) };
            if let Err(fault) = self.follow(&mut path, code, memory) {
                return Err(self.place(fault, &code[path.at]));
            }
        }
        let stuck = |what, at: usize| self.place(Fault::new(Code::LAUNCH_FAILED, what), &code[at]);
        match (&self.at_shuffle[..], &self.at_barrier[..]) {
            ([path, ..], _) => Err(stuck("some members of a shuffle never reach it", path.at)),
            (_, [first, rest @ ..]) if rest.iter().any(|path| path.at != first.at) => {
                Err(stuck("the warp's lanes wait at different barriers", first.at - 1))
            }
            _ => Ok(()),
        }
    }

    /// Runs a path until it branches, waits, ends, or catches up with another.
    fn follow(
        &mut self,
        path: &mut Path,
        code: &[Instruction],
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        let next_path = self.ready.iter().map(|path| path.at).min();
        while path.lanes != 0 {
            if Some(path.at) == next_path {
                self.ready.push(*path);
                break;
            }
            let instruction = &code[path.at];
            if let Operation::Shuffle(_) = instruction.operation {
                path.lanes |= take(&mut self.at_shuffle, path.at);
            }
            let lanes = match instruction.guard {
                Some((predicate, wanted)) => path.lanes & self.lanes_where(predicate, wanted),
                None => path.lanes,
            };
            match instruction.operation {
                _ if lanes == 0 => {}
                Operation::Branch(target) => {
                    self.ready.push(Path { at: target, lanes });
                    if lanes != path.lanes {
                        self.ready.push(Path { at: path.at + 1, lanes: path.lanes & !lanes });
                    }
                    break;
                }
                Operation::Barrier => {
                    self.at_barrier.push(Path { at: path.at + 1, lanes });
                    path.lanes &= !lanes;
                }
                Operation::Exit => {
                    self.live &= !lanes;
                    path.lanes &= !lanes;
                    // A shuffle does not wait for members that have ended.
                    self.ready.append(&mut self.at_shuffle);
                }
                Operation::Shuffle(mode) => {
                    let members = &self.registers[instruction.reads[3]];
                    let members = members[lanes.trailing_zeros() as usize] as Mask;
                    if members & self.live & !path.lanes != 0 {
                        self.at_shuffle.push(*path);
                        break;
                    }
                    self.shuffle(mode, instruction, lanes);
                }
                Operation::Compute(function, ty) => {
                    let operands = [0, 1, 2, 3].map(|n| &*self.registers[instruction.reads[n]]);
                    function(&operands, ty, instruction.keep, self.spare);
                    self.keep_result(instruction.writes[0], lanes);
                }
                Operation::Load(access) => {
                    let by = Accessors { warp: self.index, lanes };
                    let bases = &self.registers[instruction.reads[0]];
                    let loaded = memory.load(access, by, bases, instruction.writes.len())?;
                    for (index, &slot) in instruction.writes.iter().enumerate() {
                        loaded.read(index, instruction.keep, self.spare);
                        self.keep_result(slot, lanes);
                    }
                }
                Operation::Store(access) => {
                    let by = Accessors { warp: self.index, lanes };
                    let elements =
                        instruction.reads[1..].iter().map(|&slot| &*self.registers[slot]);
                    memory.store(access, by, self.registers[instruction.reads[0]], elements)?;
                }
                Operation::ReadTimer => {
                    std::thread::sleep(TIMER_PAUSE);
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
                    self.spare.fill(now as u64);
                    self.keep_result(instruction.writes[0], lanes);
                }
                Operation::Fence => fence(Ordering::SeqCst),
                Operation::Trap => return Err(Fault::new(Code::LAUNCH_FAILED, "it ran `trap`")),
            }
            path.at += 1;
        }
        Ok(())
    }

    fn shuffle(&mut self, mode: Shuffle, instruction: &Instruction, lanes: Mask) {
        let [values, selectors, bounds] = [0, 1, 2].map(|n| &self.registers[instruction.reads[n]]);
        let (mut results, mut in_bounds) = ([0; LANES], [0; LANES]);
        for lane in lanes_of(lanes) {
            // The bounds split the warp into segments, and give the last lane to read in each.
            let (own, selector) = (lane as i32, selectors[lane] as i32 & 31);
            let (segment, limit) = (bounds[lane] as i32 >> 8 & 31, bounds[lane] as i32 & 31);
            let limit = own & segment | limit & !segment;
            let source = match mode {
                Shuffle::Up => own - selector,
                Shuffle::Down => own + selector,
                Shuffle::Butterfly => own ^ selector,
                Shuffle::Index => own & segment | selector & !segment,
            };
            let valid = if let Shuffle::Up = mode { source >= limit } else { source <= limit };
            results[lane] = values[if valid { source as usize } else { lane }];
            in_bounds[lane] = valid.into();
        }
        for (&slot, values) in instruction.writes.iter().zip([results, in_bounds]) {
            *self.spare = values;
            self.keep_result(slot, lanes);
        }
    }

    /// Moves some lanes of the spare register to another.
    #[inline(always)]
    fn keep_result(&mut self, slot: Slot, lanes: Mask) {
        let register = &mut self.registers[slot];
        if lanes == Mask::MAX {
            std::mem::swap(register, &mut self.spare);
        } else {
            lanes_of(lanes).for_each(|lane| register[lane] = self.spare[lane]);
        }
    }

    fn lanes_where(&self, predicate: Slot, wanted: bool) -> Mask {
        let values = self.registers[predicate].iter().enumerate();
        let set = values.fold(0, |set, (lane, &value)| set | (value as Mask & 1) << lane);
        if wanted { set } else { !set }
    }

    fn place(&self, fault: Fault, instruction: &Instruction) -> Fault {
        let what = format!("warp {}, line {}: {}", self.index, instruction.line, fault.what);
        Fault { what, ..fault }
    }
}

/// Removes the paths that are at one instruction, and returns their lanes.
fn take(paths: &mut Vec<Path>, at: usize) -> Mask {
    paths.extract_if(.., |path| path.at == at).fold(0, |lanes, path| lanes | path.lanes)
}

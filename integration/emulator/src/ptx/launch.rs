//! Runs a kernel's grid, one thread block after another.

use std::cell::RefCell;

use super::memory::{Memory, Window};
use super::warp::Warp;
use super::{Fault, Kernel, LANES, Lanes, Mask, Preset};

/// What a register holds before a thread's first kernel writes it.
const GARBAGE: u64 = 0xA5A5_A5A5_A5A5_A5A5;

#[derive(Debug)]
pub struct Launch {
    /// Blocks in the grid and threads in a block, along x, y and z. A block has 1 to 1024 threads.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub parameters: Vec<u8>,
}

impl Launch {
    /// Runs `kernel` on this thread. It stops early, with a fault, once `abandoned` says so.
    pub fn run(
        &self,
        kernel: &Kernel,
        global: &[Window],
        abandoned: &dyn Fn() -> bool,
    ) -> Result<(), Fault> {
        thread_local! {
            /// Kept between launches, because a small launch takes less time than allocating it.
            static REGISTERS: RefCell<Vec<Lanes>> = const { RefCell::new(Vec::new()) };
        }
        REGISTERS.with_borrow_mut(|registers| {
            let slots = kernel.slots + 1;
            registers.resize(self.threads().div_ceil(LANES) * slots, [GARBAGE; LANES]);
            let warps = registers.chunks_mut(slots).enumerate();
            let mut warps: Vec<_> = warps.map(|(index, own)| Warp::new(index, own)).collect();
            let mut memory = Memory::new(global, &self.parameters, kernel.shared_bytes);
            // A GPU promises no order among blocks, so this is not the one that a kernel might assume.
            for block in (0..self.grid.iter().map(|&size| size as usize).product()).rev() {
                self.run_block(kernel, block, &mut warps, &mut memory, abandoned).map_err(
                    |fault| {
                        let what =
                            format!("kernel `{}`, block {block}, {}", kernel.name, fault.what);
                        Fault { what, ..fault }
                    },
                )?;
            }
            Ok(())
        })
    }

    fn run_block(
        &self,
        kernel: &Kernel,
        block: usize,
        warps: &mut [Warp],
        memory: &mut Memory,
        abandoned: &dyn Fn() -> bool,
    ) -> Result<(), Fault> {
        memory.start_block();
        for (warp, first) in warps.iter_mut().zip((0..).step_by(LANES)) {
            for &(slot, preset) in &kernel.presets {
                *warp.registers[slot] = self.value(preset, block, first);
            }
            warp.start(Mask::MAX >> (first + LANES).saturating_sub(self.threads()));
        }
        while !warps.iter().all(Warp::has_ended) {
            warps.iter_mut().try_for_each(|warp| warp.run(&kernel.code, memory, abandoned))?;
            memory.pass_barrier();
        }
        Ok(())
    }

    /// A preset's value in the warp whose first thread is number `first` of its block.
    fn value(&self, preset: Preset, block: usize, first: usize) -> Lanes {
        match preset {
            Preset::Constant(value) => [value; LANES],
            Preset::BlockSize(axis) => [self.block[axis].into(); LANES],
            Preset::GridSize(axis) => [self.grid[axis].into(); LANES],
            Preset::Block(axis) => [coordinate(block, self.grid, axis); LANES],
            Preset::Thread(axis) => {
                std::array::from_fn(|n| coordinate(first + n, self.block, axis))
            }
            Preset::Lane => std::array::from_fn(|lane| lane as u64),
        }
    }

    fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }
}

/// Where item number `index` lies along one axis. The x axis varies fastest.
fn coordinate(index: usize, sizes: [u32; 3], axis: usize) -> u64 {
    let step: u64 = sizes[..axis].iter().map(|&size| u64::from(size)).product();
    index as u64 / step % u64::from(sizes[axis])
}

//! The memory that a kernel can reach, and the checks on each access to it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Access, Fault, Kind, LANES, Lanes, Mask, Space, Type, lanes_of};
use crate::code::Code;

/// A range of global memory: an allocation, or pinned host memory.
#[derive(Clone, Debug)]
pub struct Window {
    start: u64,
    len: u64,
    /// Where the interpreter finds the bytes.
    host: usize,
    live: Arc<AtomicBool>,
}

impl Window {
    /// Shows the `len` bytes at `host` to kernels at the address `start`.
    ///
    /// # Safety
    /// The bytes are readable and writable whenever a kernel runs with this window and `live` is
    /// true.
    pub unsafe fn new(start: u64, len: u64, host: usize, live: Arc<AtomicBool>) -> Self {
        Self { start, len, host, live }
    }

    fn find(&self, address: u64, bytes: usize) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.start);
        let fits = offset < self.len && bytes as u64 <= self.len.wrapping_sub(offset);
        fits.then(|| self.host.wrapping_add(offset as usize) as *mut u8)
    }
}

/// All that one thread block can read and write.
pub struct Memory<'a> {
    global: &'a [Window],
    parameters: Vec<u8>,
    shared: Vec<u8>,
    /// For each byte of shared memory, the warps that have read it and those that have written it
    /// since the last barrier.
    readers: Vec<u32>,
    writers: Vec<u32>,
    /// Those of the last access.
    places: Places,
}

/// Where each lane's access lands.
type Places = [*mut u8; LANES];

/// The lanes that make an access.
#[derive(Clone, Copy)]
pub struct Accessors {
    pub warp: usize,
    pub lanes: Mask,
}

impl<'a> Memory<'a> {
    pub fn new(global: &'a [Window], parameters: &[u8], shared_bytes: usize) -> Self {
        Self {
            global,
            parameters: parameters.to_vec(),
            shared: vec![0; shared_bytes],
            readers: vec![0; shared_bytes],
            writers: vec![0; shared_bytes],
            places: [std::ptr::null_mut(); LANES],
        }
    }

    /// Leaves garbage in shared memory, as a block finds it.
    pub fn start_block(&mut self) {
        self.shared.fill(0xA5);
        self.pass_barrier();
    }

    pub fn pass_barrier(&mut self) {
        self.readers.fill(0);
        self.writers.fill(0);
    }

    /// Checks a load of `count` elements in each lane.
    pub fn load(
        &mut self,
        access: Access,
        mut by: Accessors,
        bases: &Lanes,
        count: usize,
    ) -> Result<Loaded<'_>, Fault> {
        // Most loads read one address in every lane, which need be checked and read only once.
        let first = by.lanes.trailing_zeros() as usize;
        let differences = |sum, base: &u64| sum | (base ^ bases[first]);
        let differences = match by.lanes {
            Mask::MAX => bases.iter().fold(0, differences),
            lanes => lanes_of(lanes).map(|lane| &bases[lane]).fold(0, differences),
        };
        if differences == 0 {
            by.lanes = 1 << first;
        }
        self.locate(access, by, bases, count * access.element.bytes(), false)?;
        Ok(Loaded { places: &self.places, lanes: by.lanes, element: access.element, count })
    }

    pub fn store<'r>(
        &mut self,
        access: Access,
        by: Accessors,
        bases: &Lanes,
        elements: impl ExactSizeIterator<Item = &'r Lanes>,
    ) -> Result<(), Fault> {
        let size = access.element.bytes();
        self.locate(access, by, bases, elements.len() * size, true)?;
        for (index, values) in elements.enumerate() {
            for lane in lanes_of(by.lanes) {
                // SAFETY: `locate` found room for all the elements at this lane's place.
                unsafe { write(self.places[lane].add(index * size), size, values[lane]) };
            }
        }
        Ok(())
    }

    /// Checks each lane's access of `bytes` bytes, a power of two, and finds its place.
    fn locate(
        &mut self,
        access: Access,
        by: Accessors,
        bases: &Lanes,
        bytes: usize,
        writes: bool,
    ) -> Result<(), Fault> {
        let mut window: Option<&Window> = None;
        for lane in lanes_of(by.lanes) {
            let address = bases[lane].wrapping_add(access.offset);
            let fault = |code, why| describe(code, access, lane, address, bytes, writes, why);
            if address & (bytes as u64).wrapping_sub(1) != 0 {
                return Err(fault(Code::MISALIGNED_ADDRESS, "is misaligned"));
            }
            let range = address as usize..(address as usize).wrapping_add(bytes);
            let place = match access.space {
                Space::Global => window.and_then(|last| last.find(address, bytes)).or_else(|| {
                    let holds = |window: &&Window| window.find(address, bytes).is_some();
                    let is_live = |window: &&Window| window.live.load(Ordering::Acquire);
                    window = self.global.iter().filter(holds).find(is_live);
                    window?.find(address, bytes)
                }),
                Space::Parameter => within(&mut self.parameters, &range),
                Space::Shared => within(&mut self.shared, &range),
            };
            let why = "is outside all memory that this context can reach";
            self.places[lane] = place.ok_or_else(|| fault(Code::ILLEGAL_ADDRESS, why))?;
            if access.space == Space::Shared && self.races(range, by.warp, writes) {
                let why = "races with another warp: there is no barrier between their accesses";
                return Err(fault(Code::LAUNCH_FAILED, why));
            }
        }
        Ok(())
    }

    /// Notes an access to shared memory, and says whether it conflicts with another warp's.
    fn races(&mut self, range: std::ops::Range<usize>, warp: usize, writes: bool) -> bool {
        let (this, mut conflicts) = (1 << warp, 0);
        for (readers, writers) in
            self.readers[range.clone()].iter_mut().zip(&mut self.writers[range])
        {
            conflicts |= if writes { *readers | *writers } else { *writers };
            *(if writes { writers } else { readers }) |= this;
        }
        conflicts & !this != 0
    }
}

/// A load that has passed its checks.
pub struct Loaded<'a> {
    places: &'a Places,
    /// The lanes that have a place. If there is only one, every lane reads from there.
    lanes: Mask,
    element: Type,
    count: usize,
}

impl Loaded<'_> {
    /// Reads element number `index` in each lane, and writes those of its bits that are in `keep`.
    pub fn read(&self, index: usize, keep: u64, values: &mut Lanes) {
        assert!(index < self.count);
        let size = self.element.bytes();
        let element = |lane: usize| {
            // SAFETY: `locate` found `count` elements at this lane's place.
            let value = unsafe { read(self.places[lane].add(index * size), size) };
            if self.element.kind == Kind::Signed {
                self.element.extend(value) & keep
            } else {
                value
            }
        };
        if self.lanes.is_power_of_two() {
            values.fill(element(self.lanes.trailing_zeros() as usize));
        } else {
            lanes_of(self.lanes).for_each(|lane| values[lane] = element(lane));
        }
    }
}

fn within(bytes: &mut Vec<u8>, range: &std::ops::Range<usize>) -> Option<*mut u8> {
    let fits = range.start < range.end && range.end <= bytes.len();
    fits.then(|| bytes.as_mut_ptr().wrapping_add(range.start))
}

#[cold]
fn describe(
    code: Code,
    access: Access,
    lane: usize,
    address: u64,
    bytes: usize,
    writes: bool,
    why: &str,
) -> Fault {
    let verb = if writes { "write" } else { "read" };
    let space = format!("{:?}", access.space).to_lowercase();
    Fault::new(
        code,
        format!("lane {lane}'s {bytes}-byte {verb} at {space} address {address:#x} {why}"),
    )
}

/// # Safety
/// `place` is readable for `size` bytes, which is 1, 2, 4 or 8.
unsafe fn read(place: *const u8, size: usize) -> u64 {
    // SAFETY: the caller vouches for the bytes. No reference is made, since others may write them.
    unsafe {
        match size {
            1 => place.read().into(),
            2 => place.cast::<u16>().read_unaligned().into(),
            4 => place.cast::<u32>().read_unaligned().into(),
            _ => place.cast::<u64>().read_unaligned(),
        }
    }
}

/// # Safety
/// `place` is writable for `size` bytes, which is 1, 2, 4 or 8.
unsafe fn write(place: *mut u8, size: usize, value: u64) {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        match size {
            1 => place.write(value as u8),
            2 => place.cast::<u16>().write_unaligned(value as u16),
            4 => place.cast::<u32>().write_unaligned(value as u32),
            _ => place.cast::<u64>().write_unaligned(value),
        }
    }
}

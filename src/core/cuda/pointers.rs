//! Checks that a caller's memory is where the caller says, before a copy crashes on it.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::{Gpu, driver};
use crate::error::{ErrorKind, Result, ensure};

/// Each of `planes` is a layer's number and the addresses of one of its planes.
pub fn check_memory(
    device: Option<u32>,
    mut planes: impl Iterator<Item = (usize, Range<usize>)>,
) -> Result<()> {
    if let Some(device) = device {
        let gpu = Gpu::get(device)?;
        let _current = gpu.enter()?;
        return planes.try_for_each(|(layer, plane)| check_on_device(device, layer, plane));
    }
    let (_reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
        .map_err(|cause| ErrorKind::Limit.because(format!("cannot create a pipe: {cause}")))?;
    planes.try_for_each(|(layer, plane)| check_on_host(&writer, layer, plane))
}

/// Asks the kernel, and not CUDA, which a process with no GPU pool should never have to start.
fn check_on_host(pipe: &OwnedFd, layer: usize, plane: Range<usize>) -> Result<()> {
    let readable = |addr: usize| {
        // SAFETY: the kernel checks the address, and only reads the byte.
        let written = unsafe { nix::libc::write(pipe.as_raw_fd(), addr as *const c_void, 1) };
        Errno::result(written) != Err(Errno::EFAULT)
    };
    ensure!(
        readable(plane.start),
        InvalidLayout,
        "layer {layer} is given as host memory, but the CPU cannot read {:#x}; \
         if that is a GPU's address, name its device",
        plane.start
    );
    ensure!(readable(plane.end - 1), InvalidLayout, "{}", overrun(layer, &plane));
    Ok(())
}

fn check_on_device(device: u32, layer: usize, plane: Range<usize>) -> Result<()> {
    let first = Allocation::at(plane.start)?;
    ensure!(
        first.is_on_a_gpu(),
        InvalidLayout,
        "layer {layer} is given as memory of GPU {device}, but {:#x} is no GPU's address; \
         if it is host memory, pinned or not, name no device",
        plane.start
    );
    ensure!(
        first.managed != 0 || first.ordinal == device as i32,
        InvalidLayout,
        "layer {layer} is given as memory of GPU {device}, but it is on GPU {}; name that one",
        first.ordinal
    );
    // An engine that maps virtual memory itself may lay one plane over several reservations.
    let fits = plane.end <= first.start + first.len
        || (first.from_malloc == 0 && Allocation::at(plane.end - 1)?.is_on_a_gpu());
    ensure!(fits, InvalidLayout, "{}", overrun(layer, &plane));
    Ok(())
}

fn overrun(layer: usize, plane: &Range<usize>) -> String {
    format!(
        "a plane of layer {layer}, {} bytes from {:#x}, runs past the end of its allocation; \
         check its shape and strides",
        plane.len(),
        plane.start
    )
}

/// What the driver knows of an address. All is zero for one that it does not know.
#[derive(Default)]
struct Allocation {
    memory_type: u32,
    managed: u32,
    ordinal: i32,
    from_malloc: u32,
    start: usize,
    len: usize,
}

impl Allocation {
    fn at(addr: usize) -> Result<Self> {
        let mut found = Self::default();
        // Each `CUpointer_attribute`, and where its value goes.
        let fields: [(u32, *mut c_void); 6] = [
            (2, (&raw mut found.memory_type).cast()),
            (8, (&raw mut found.managed).cast()),
            (9, (&raw mut found.ordinal).cast()),
            (10, (&raw mut found.from_malloc).cast()),
            (11, (&raw mut found.start).cast()),
            (12, (&raw mut found.len).cast()),
        ];
        let (names, mut values) = (fields.map(|field| field.0), fields.map(|field| field.1));
        // SAFETY: each field is at least as large as its attribute's value.
        unsafe { driver::cuPointerGetAttributes(6, names.as_ptr(), values.as_mut_ptr(), addr) }?;
        Ok(found)
    }

    fn is_on_a_gpu(&self) -> bool {
        /// `CU_MEMORYTYPE_DEVICE`.
        const DEVICE: u32 = 2;
        self.memory_type == DEVICE || self.managed != 0
    }
}

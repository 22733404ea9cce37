//! Where a frame stands between the socket and the blocks.
#![allow(unsafe_code)]

use crate::MemoryDescriptor;
use crate::client::state::{Copiers, Loan};
use kvferry_core::engine::Job;
use kvferry_core::error::Result;
use kvferry_core::limits::DATA_BUFFER_BYTES;

/// A frame that starts a page is copied in whole cache lines.
const ALIGN: usize = 4096;

pub struct Buffers<'a> {
    /// Made at the start, since failing to get it later would abort the process. Its pages cost
    /// nothing until they are used.
    own: Vec<u8>,
    copiers: &'a Copiers,
}

pub enum Buffer<'a> {
    Host(&'a mut [u8]),
    Pinned(Loan<'a>),
}

impl<'a> Buffers<'a> {
    pub fn new(copiers: &'a Copiers) -> Self {
        Self { own: vec![0; DATA_BUFFER_BYTES + ALIGN], copiers }
    }

    /// One that a pool on this GPU, or on none, can be copied to and from. It may have to be waited for.
    pub fn lend(&mut self, device: Option<u32>) -> Buffer<'_> {
        if let Some(device) = device {
            return Buffer::Pinned(self.copiers.lend(device));
        }
        let start = self.own.as_ptr().align_offset(ALIGN);
        Buffer::Host(&mut self.own[start..][..DATA_BUFFER_BYTES])
    }
}

impl Buffer<'_> {
    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Host(bytes) => bytes,
            // SAFETY: the memory is this process's alone, and comes with the loan. A kernel touches it
            // only during `copy`, which cannot be called while the slice lives.
            Self::Pinned(kit) => unsafe {
                std::slice::from_raw_parts_mut(kit.frame.addr() as *mut u8, DATA_BUFFER_BYTES)
            },
        }
    }

    /// Runs the job on the start of this buffer, and returns the checksum.
    pub fn copy(&mut self, job: &Job) -> Result<u64> {
        assert!(job.len <= DATA_BUFFER_BYTES);
        match self {
            Self::Host(bytes) => {
                assert_eq!(job.device(), None);
                // SAFETY: both conditions were just checked.
                Ok(unsafe { job.copy_on_host(bytes.as_mut_ptr() as usize) })
            }
            Self::Pinned(kit) => {
                assert_eq!(job.device(), Some(kit.copier.gpu().ordinal));
                let frame = kit.frame.device_addr().expect("it was pinned for a GPU");
                // SAFETY: the frame is long enough, and was pinned for the job's GPU.
                unsafe { job.copy_on_device(&mut kit.copier, frame, true) }
            }
        }
    }
}

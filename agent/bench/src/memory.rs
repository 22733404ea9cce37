//! A worker's memory: filled so that any byte can be recomputed, dirtied, and checked.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Result, ensure};
use kvferry::{DType, DeviceStorage, HostOptions, HostStorage, Memset, Plane, PoolOptions, Region};

use crate::shape::{DIM, ELEMENT, Job, ROW, Shape};

/// Stays in the second-level cache between being computed and being copied.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Debug)]
pub enum Memory {
    Host(Arc<HostStorage>),
    Device(Arc<DeviceStorage>),
}

impl Memory {
    pub fn new(bytes: usize, device: bool, shareable: bool) -> Result<Self> {
        let options = HostOptions::default().shareable(shareable);
        // Shared memory gets huge pages only where the system has been set up for it.
        let options =
            if shareable { options } else { options.page_size(kvferry::PageSize::Transparent) };
        Ok(match device {
            true => Self::Device(Arc::new(DeviceStorage::new(bytes, 0)?)),
            false => Self::Host(Arc::new(HostStorage::with_options(bytes, &options)?)),
        })
    }

    /// The layers and options of a pool of this shape, at the start of the memory.
    pub fn describe(&self, shape: Shape) -> Result<(Vec<Vec<Plane>>, PoolOptions)> {
        let region = match self {
            Self::Host(storage) => Region::new(storage.clone()),
            Self::Device(storage) => Region::new(storage.clone()),
        };
        let planes = (0..shape.all_planes()).map(|plane| {
            let view = shape.view(plane);
            let strides = view.strides.map(|bytes| bytes / ELEMENT);
            region.strided_plane(view.start, DType::BF16, view.shape, strides)
        });
        let planes = planes.collect::<Result<Vec<_>, _>>()?;
        let options =
            PoolOptions::default().kv_heads(shape.kv_heads as u32).tp_size(shape.tp_size as u32);
        Ok((planes.chunks(shape.planes).map(<[_]>::to_vec).collect(), options))
    }

    /// Where another process can open shareable host memory.
    pub fn path(&self) -> Option<String> {
        let Self::Host(storage) = self else { return None };
        Some(format!("/proc/{}/fd/{}", std::process::id(), storage.fd()?.as_raw_fd()))
    }

    /// Fills the memory with the random bytes that `seed` stands for.
    pub fn fill(&self, seed: u64) -> Result<()> {
        let len = match self {
            Self::Host(storage) => storage.len(),
            Self::Device(storage) => storage.len(),
        };
        let mut chunk = vec![0; CHUNK];
        for offset in (0..len).step_by(CHUNK) {
            contents(seed, offset, &mut chunk);
            let chunk = &chunk[..CHUNK.min(len - offset)];
            match self {
                Self::Host(storage) => storage.write_at(offset, chunk)?,
                Self::Device(storage) => storage.write_at(offset, chunk)?,
            }
        }
        Ok(())
    }

    /// Overwrites what the jobs are about to write, so that no earlier round can pass their check.
    pub fn dirty(&self, jobs: &[Job]) -> Result<()> {
        match self {
            Self::Host(storage) => jobs.iter().flat_map(Job::pages).try_for_each(|page| {
                let (start, len) = page.extent();
                storage.memset(0xdd, start, len)
            })?,
            // A call for each page would take far longer.
            Self::Device(storage) => storage.memset(0xdd, 0, storage.len())?,
        }
        Ok(())
    }

    /// Compares every byte that the jobs should have written, and returns how many that is.
    pub fn check(&self, jobs: &[Job], scratch: &mut Vec<u8>) -> Result<usize> {
        if let Self::Device(storage) = self {
            scratch.resize(storage.len(), 0);
            storage.read_at(0, scratch)?;
        }
        let (mut checked, mut expected, mut gathered) = (0, [0; ROW], [0; ROW]);
        for job in jobs {
            for page in job.pages() {
                let base = match (self, page.extent()) {
                    (Self::Device(_), _) => 0,
                    (Self::Host(storage), (start, len)) => {
                        scratch.resize(len, 0);
                        storage.read_at(start, scratch)?;
                        start
                    }
                };
                for (from, into) in page.rows() {
                    expected_row(job.seed, from, page.source.strides[3], &mut expected);
                    let found = row(&scratch[into - base..], page.sink.strides[3], &mut gathered);
                    ensure!(
                        *found == expected,
                        "wrong bytes: the row at byte {into} of the destination is not the one at \
                         byte {from} of the source"
                    );
                    checked += ROW;
                }
            }
        }
        Ok(checked)
    }
}

/// Wyrand's output function, which reaches any position in one step.
fn word(seed: u64, offset: usize) -> [u8; 8] {
    let state = seed.wrapping_add((offset as u64 / 8).wrapping_mul(0x2d35_8dcc_aa6c_78a5));
    let product = u128::from(state) * u128::from(state ^ 0x8bb8_4b93_962e_acc9);
    (product as u64 ^ (product >> 64) as u64).to_le_bytes()
}

/// What a source holds from `offset`, which is a multiple of 8.
fn contents(seed: u64, offset: usize, into: &mut [u8]) {
    for (index, bytes) in into.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *bytes = word(seed, offset.wrapping_add(index.wrapping_mul(8)));
    }
}

fn expected_row(seed: u64, offset: usize, stride: usize, into: &mut [u8; ROW]) {
    if stride == ELEMENT {
        return contents(seed, offset, into);
    }
    for (index, element) in into.as_chunks_mut::<ELEMENT>().0.iter_mut().enumerate() {
        let at = offset + index * stride;
        element.copy_from_slice(&word(seed, at)[at % 8..][..ELEMENT]);
    }
}

fn row<'a>(bytes: &'a [u8], stride: usize, gathered: &'a mut [u8; ROW]) -> &'a [u8] {
    if stride == ELEMENT {
        return &bytes[..ROW];
    }
    for index in 0..DIM {
        gathered[index * ELEMENT..][..ELEMENT].copy_from_slice(&bytes[index * stride..][..ELEMENT]);
    }
    gathered
}

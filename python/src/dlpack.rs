//! Reads the tensor in a DLPack capsule.
//!
//! The capsule is not renamed, so it goes on owning its tensor: whoever holds the capsule keeps the
//! memory, and the producer's deleter runs with the GIL, as some need.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, which also starts a `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *const c_void,
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

/// Address, (device type, device), (type code, bits, lanes), shape, strides, and whether writable.
type Description = (usize, (i32, i32), (u8, u8, u16), Vec<i64>, Option<Vec<i64>>, bool);

#[pyfunction]
pub fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Description> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: a capsule of this name points to a struct that starts with its major version.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(PyValueError::new_err(format!("it has DLPack version {major}, not 1")));
        }
        // SAFETY: version 1 has this layout, and the capsule keeps the struct alive.
        let managed = unsafe { managed.cast::<Versioned>().as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        let managed = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: a capsule of this name keeps alive a struct that starts with its tensor.
        (unsafe { managed.cast::<Tensor>().as_ref() }, 0)
    };
    if flags & COPIED != 0 {
        return Err(PyValueError::new_err("it exported a copy of itself"));
    }
    let axes = |values: *const i64| {
        // SAFETY: `shape`, and `strides` unless it is null, have `ndim` entries.
        let entry = |axis| unsafe { values.offset(axis as isize).read() };
        (!values.is_null()).then(|| (0..tensor.ndim).map(entry).collect::<Vec<_>>())
    };
    Ok((
        (tensor.data as usize).wrapping_add(tensor.byte_offset as usize),
        (tensor.device_type, tensor.device_id),
        (tensor.code, tensor.bits, tensor.lanes),
        axes(tensor.shape).unwrap_or_default(),
        axes(tensor.strides),
        flags & READ_ONLY == 0,
    ))
}

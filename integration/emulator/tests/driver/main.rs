//! The driver's rules, tested through the built library and cudarc's declarations of `cuda.h`.

#![allow(unsafe_code)]

#[macro_use]
mod cuda;
mod capture;
mod contexts;
mod harness;
mod machine;
mod memory;
mod settings;
mod streams;

//! Loading PTX, and launching its kernels.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use super::{Out, getter, traced};
use crate::code::{Code, Result, require};
use crate::driver::{ContextId, Handle, Health, Loaded, Region, enter, lock, settle};
use crate::ptx::{self, Kernel, Launch, Window};
use crate::settings::settings;

const MAX_THREADS: u64 = 1024;
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Code {
    traced("cuModuleLoadData", |_| {
        drop(settle()?);
        require(!image.is_null(), Code::INVALID_VALUE)?;
        // SAFETY: PTX ends in a NUL, and the header of any binary image has one.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let parsed = ptx::parse(&text).map_err(|why| {
            crate::report(format!("cannot load PTX: {why}"));
            Code::INVALID_PTX
        })?;
        require(parsed.version <= newest_ptx(), Code::UNSUPPORTED_PTX_VERSION)?;
        std::thread::sleep(settings().jit_time);

        let (mut driver, context) = enter()?;
        let functions = parsed.kernels.iter().map(|_| driver.new_handle()).collect();
        let handle = driver.new_handle();
        driver.modules.insert(handle, Loaded { context, module: Arc::new(parsed), functions });
        module.set(handle)
    })
}

/// The newest version of PTX that this version of the driver takes.
fn newest_ptx() -> (u32, u32) {
    let version = settings().driver_version.max(0) as u32;
    match (version / 1000, version % 1000 / 10) {
        // CUDA 12.6 brought no new version.
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major.saturating_sub(4), minor),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    traced("cuModuleUnload", |_| {
        let (mut driver, context) = settle()?;
        let is_ours = driver.modules.get(&module).is_some_and(|loaded| loaded.context == context);
        require(is_ours, Code::INVALID_HANDLE)?;
        driver.modules.remove(&module);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    getter("cuModuleGetFunction", || {
        let (driver, context) = enter()?;
        let loaded = driver.modules.get(&module).filter(|loaded| loaded.context == context);
        let loaded = loaded.ok_or(Code::INVALID_HANDLE)?;
        require(!name.is_null(), Code::INVALID_VALUE)?;
        // SAFETY: the caller passes a string that ends in a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let index = loaded.module.kernels.iter().position(|kernel| kernel.name == name);
        function.set(loaded.functions[index.ok_or(Code::NOT_FOUND)?])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    // PTX that could use dynamic shared memory is refused when it is loaded.
    _dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Code {
    traced("cuLaunchKernel", |note| {
        if !extra.is_null() {
            super::unmodelled::refuse("cuLaunchKernel with `extra`");
        }
        let (mut driver, context) = enter()?;
        let stream = driver.find_stream_in(context, stream)?;
        let mut modules = driver.modules.values().filter(|loaded| loaded.context == context);
        let found = modules.find_map(|loaded| {
            Some((loaded.module.clone(), loaded.functions.iter().position(|&f| f == function)?))
        });
        let (module, index) = found.ok_or(Code::INVALID_HANDLE)?;
        let kernel = &module.kernels[index];
        note.detail.clone_from(&kernel.name);

        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let within =
            |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|n| (1..=most[n]).contains(&sizes[n]));
        require(within(grid, MAX_GRID) && within(block, MAX_BLOCK), Code::INVALID_VALUE)?;
        let most = kernel.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS);
        require(u64::from(block_x * block_y * block_z) <= most, Code::INVALID_VALUE)?;
        // SAFETY: the caller passes an argument for each of the kernel's parameters.
        let launch = Launch { grid, block, parameters: unsafe { pack(kernel, arguments) }? };
        let job = move |health: &Health| run(&launch, &module.kernels[index], context, health);
        driver.submit(stream, Box::new(job))
    })
}

/// Copies a launch's arguments to where the kernel reads them.
///
/// # Safety
/// `arguments` is null, or has a pointer to a value of the right size for each parameter.
unsafe fn pack(kernel: &Kernel, arguments: *const *const u8) -> Result<Vec<u8>> {
    require(kernel.parameters.is_empty() || !arguments.is_null(), Code::INVALID_VALUE)?;
    let mut bytes = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
    for (index, range) in kernel.parameters.iter().enumerate() {
        let place = bytes[range.clone()].as_mut_ptr();
        // SAFETY: the caller vouches for the argument, and its place is as long.
        unsafe { place.copy_from_nonoverlapping(*arguments.add(index), range.len()) };
    }
    Ok(bytes)
}

/// Runs a kernel on its stream's thread, with the memory that its context can reach by then.
fn run(launch: &Launch, kernel: &Kernel, context: ContextId, health: &Health) {
    let Ok(driver) = lock() else { return };
    let reachable = driver.memory.regions().filter(|region| driver.reaches(context, region));
    let regions: Vec<Region> = reachable.cloned().collect();
    drop(driver);
    let window = |region: &Region| {
        let start = region.range.start;
        // SAFETY: `regions` keeps device memory mapped until the kernel ends, and pinned memory is
        // mapped for as long as it is live.
        unsafe { Window::new(start, region.len(), region.host_address(start), region.live.clone()) }
    };
    let windows: Vec<_> = regions.iter().map(window).collect();
    if let Err(fault) = launch.run(kernel, &windows, &|| health.check().is_err()) {
        health.fail(fault.code, &fault.what);
    }
}

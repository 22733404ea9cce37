//! The record of driver calls that `EMULATED_GPU_TRACE` asks for, one JSON object to a line.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::sync::{Mutex, OnceLock};

use crate::code::Code;
use crate::settings::settings;

/// What a call says about itself, beyond its name and result.
#[derive(Default)]
pub struct Note {
    /// The machine's index of the GPU, whatever this process's ordinal for it is.
    pub gpu: Option<usize>,
    pub bytes: u64,
    pub detail: String,
    /// The event or stream that the call polls.
    pub polled: Option<usize>,
}

pub fn record(call: &str, result: Code, note: &Note) {
    static FILE: OnceLock<File> = OnceLock::new();
    let Some(path) = &settings().trace else { return };
    if note.polled.is_some_and(|handle| is_repeated_poll(handle, result)) {
        return;
    }
    let failed = |error| -> ! { crate::fatal(format!("cannot write {}: {error}", path.display())) };
    let mut file = FILE.get_or_init(|| {
        File::options().append(true).create(true).open(path).unwrap_or_else(|error| failed(error))
    });
    let (pid, thread, result) = (std::process::id(), thread_name(), result.0);
    let Note { bytes, detail, .. } = note;
    let gpu = note.gpu.map_or("null".into(), |gpu| gpu.to_string());
    let mut line = format!(
        r#"{{"pid":{pid},"thread":"{thread}","call":"{call}","result":{result},"gpu":{gpu},"bytes":{bytes},"detail":"{detail}"}}"#
    );
    line.push('\n');
    // One write for each line, so that processes can share the file.
    file.write_all(line.as_bytes()).unwrap_or_else(|error| failed(error));
}

fn is_repeated_poll(handle: usize, result: Code) -> bool {
    static NOT_READY: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let mut not_ready = NOT_READY.lock().unwrap();
    if result == Code::NOT_READY {
        return !not_ready.insert(handle);
    }
    not_ready.remove(&handle);
    false
}

/// The kernel's name for this thread, with `?` for whatever JSON would need escaped.
fn thread_name() -> String {
    let mut name = [0u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let plain = |byte: u8| (b' '..=b'~').contains(&byte) && !br#""\"#.contains(&byte);
    let bytes = name.into_iter().take_while(|&byte| byte != 0);
    bytes.map(|byte| if plain(byte) { byte.into() } else { '?' }).collect()
}

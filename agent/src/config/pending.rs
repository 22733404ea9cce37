//! What the library does not export yet.

use std::path::PathBuf;

pub(super) fn default_socket_path() -> PathBuf {
    match std::env::var_os("XDG_RUNTIME_DIR") {
        Some(dir) => PathBuf::from(dir).join("kvferry.sock"),
        None => format!("/tmp/kvferry-{}/agent.sock", nix::unistd::geteuid()).into(),
    }
}

//! The Unix socket's file.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{Mode, umask};
use tokio::net::UnixListener;

use super::hub::Hub;
use super::worker;

/// A socket that only this user can reach. Dropping it removes the file.
pub(super) struct Listener {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            prepare_folder(path)?;
            remove_stale(path)?;
            let before = umask(Mode::from_bits_truncate(0o177));
            let listener = UnixListener::bind(path);
            umask(before);
            anyhow::Ok(Self {
                listener: listener?,
                path: path.into(),
                inode: fs::metadata(path)?.ino(),
            })
        };
        bind().with_context(|| format!("cannot serve the socket {}", path.display()))
    }

    pub async fn accept(&self, hub: &Hub) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::task::spawn_local(worker::serve(hub.clone(), stream)))
                }
                Err(error) => {
                    tracing::error!(%error, "cannot accept a worker; raise `ulimit -n`");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The owner of a folder can swap the socket for one of their own. In a shared place such as /tmp,
/// anybody could have made the folder first.
fn prepare_folder(socket: &Path) -> Result<()> {
    let socket = std::path::absolute(socket)?;
    let Some(folder) = socket.parent() else { return Ok(()) };
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (owner, shared) =
        (fs::metadata(folder)?.uid(), fs::metadata(folder.join(".."))?.mode() & 0o002 != 0);
    ensure!(
        !shared || [0, nix::unistd::geteuid().as_raw()].contains(&owner),
        "its folder belongs to another user; choose another --socket"
    );
    Ok(())
}

fn remove_stale(path: &Path) -> Result<()> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    ensure!(
        file.file_type().is_socket(),
        "a file that is no socket is there; choose another --socket"
    );
    match UnixStream::connect(path) {
        Ok(_) => bail!("another agent is running on it; stop that one, or choose another --socket"),
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(cause) => Err(cause.into()),
    }
}

//! The Unix socket's file.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{Mode, umask};
use tokio::net::UnixListener;

use super::hub::Hub;
use super::worker;

/// A socket that only this user, and perhaps one group, can reach. Dropping it removes the file.
pub(super) struct Listener {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Listener {
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self> {
        let bind = || {
            prepare_folder(path, group)?;
            remove_stale(path)?;
            let before = umask(Mode::from_bits_truncate(0o177));
            let listener = UnixListener::bind(path);
            umask(before);
            let bound =
                Self { listener: listener?, path: path.into(), inode: fs::metadata(path)?.ino() };
            group.into_iter().try_for_each(|group| share(path, group, 0o660))?;
            anyhow::Ok(bound)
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
fn prepare_folder(socket: &Path, group: Option<u32>) -> Result<()> {
    let socket = std::path::absolute(socket)?;
    let Some(folder) = socket.parent() else { return Ok(()) };
    let missing: Vec<_> = folder.ancestors().take_while(|it| !it.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (owner, shared) =
        (fs::metadata(folder)?.uid(), fs::metadata(folder.join(".."))?.mode() & 0o002 != 0);
    ensure!(
        !shared || [0, nix::unistd::geteuid().as_raw()].contains(&owner),
        "its folder belongs to another user; choose another --socket"
    );
    let Some(group) = group else { return Ok(()) };
    missing.iter().try_for_each(|made| share(made, group, 0o750))?;
    // Workers in containers may have the folder mounted, so the folders above it do not matter.
    let found = fs::metadata(folder)?;
    ensure!(
        found.mode() & if found.gid() == group { 0o010 } else { 0o001 } != 0,
        "group {group} cannot enter its folder; run `chgrp {group} {0} && chmod g+x {0}`, or choose \
         another --socket",
        folder.display()
    );
    Ok(())
}

/// The group comes first, so that no other ever has the mode.
fn share(path: &Path, group: u32, mode: u32) -> Result<()> {
    chown(path, None, Some(group)).with_context(|| {
        format!("--socket-group needs the agent to be a member of group {group}, or root")
    })?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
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

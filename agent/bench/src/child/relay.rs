//! A link with a delay, for kernels that have no netem: two TUN devices, and threads that hold each
//! packet from one for a fixed time before they write it to the other.
//!
//! The devices claim to segment and checksum like a network card. TCP then hands over up to 64 KiB
//! at a time, which the other side takes whole, so the relay costs two copies and few system calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;

/// The largest IP packet, with room for the virtio header that says how to segment it.
const LARGEST: usize = (64 << 10) + 64;
/// Packets held in one direction. Any more wait in the device's own queue.
const HELD: usize = 4096;

struct Packet {
    buffer: Vec<u8>,
    len: usize,
    due: Instant,
}

/// Makes the two devices, and relays between them for the life of the process. They keep working
/// when they are renamed, or moved to another namespace.
pub fn start(names: &[String; 2], one_way: Duration) -> Result<()> {
    let [near, far] = [open(&names[0])?, open(&names[1])?];
    for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
        let (hold, held) = mpsc::sync_channel(HELD);
        let (recycle, spare) = mpsc::channel();
        thread::spawn(move || take(from, one_way, hold, spare));
        thread::spawn(move || deliver(to, held, recycle));
    }
    Ok(())
}

fn take(mut from: File, delay: Duration, hold: SyncSender<Packet>, spare: Receiver<Vec<u8>>) {
    loop {
        let mut buffer = spare.try_recv().unwrap_or_else(|_| vec![0; LARGEST]);
        let len = match from.read(&mut buffer) {
            Ok(len) => len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            // The device has gone with its namespace.
            Err(_) => return,
        };
        if hold.send(Packet { buffer, len, due: Instant::now() + delay }).is_err() {
            return;
        }
    }
}

fn deliver(mut to: File, held: Receiver<Packet>, recycle: Sender<Vec<u8>>) {
    for Packet { buffer, len, due } in held {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        // A device that is not up yet refuses the packet, which is then lost as on any link.
        let _ = to.write(&buffer[..len]);
        let _ = recycle.send(buffer);
    }
}

fn open(name: &str) -> Result<File> {
    ensure!(name.len() < libc::IFNAMSIZ, "{name} is too long for an interface's name");
    let file = File::options().read(true).write(true).open("/dev/net/tun");
    let file = file.context("cannot open /dev/net/tun")?;
    // SAFETY: an `ifreq` holds only integers and raw pointers, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: the first call reads and writes one `ifreq`, and the second takes only an integer.
    let made = unsafe {
        Errno::result(libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)).and_then(
            |_| Errno::result(libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads)),
        )
    };
    made.with_context(|| format!("cannot make the TUN device {name}"))?;
    Ok(file)
}

//! Child processes: those that answer the [protocol](crate::protocol), and commands run once.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How long a process may take to exit once its input is closed.
const GRACE: Duration = Duration::from_secs(3);

pub struct Process {
    name: String,
    child: RefCell<Child>,
    replies: RefCell<BufReader<ChildStdout>>,
}

impl Process {
    pub fn spawn(name: &str, mut command: Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            spawned.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let replies = BufReader::new(child.stdout.take().expect("it was piped")).into();
        Ok(Self { name: name.into(), child: child.into(), replies })
    }

    pub fn call<T: DeserializeOwned>(&self, request: impl Serialize) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    /// A call whose answer is empty.
    pub fn tell(&self, request: impl Serialize) -> Result<()> {
        self.call(request)
    }

    pub fn send(&self, request: impl Serialize) -> Result<()> {
        let line = serde_json::to_string(&request)? + "\n";
        let mut child = self.child.borrow_mut();
        let input = child.stdin.as_mut().expect("it is closed only on drop");
        input.write_all(line.as_bytes()).with_context(|| format!("the {} has exited", self.name))
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let mut line = String::new();
        if self.replies.borrow_mut().read_line(&mut line)? == 0 {
            bail!("the {} has exited ({})", self.name, self.child.borrow_mut().wait()?);
        }
        let reply: Result<T, String> = serde_json::from_str(&line)
            .with_context(|| format!("the {} answered {:.200?}", self.name, line.trim_end()))?;
        reply.map_err(|why| anyhow!("{}: {why}", self.name))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        drop(child.stdin.take());
        let deadline = Instant::now() + GRACE;
        while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        // Both fail only if it is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }
}

/// Runs the `kvferry` command that this process is, and returns what it printed.
pub fn kvferry(arguments: &[&OsStr]) -> Result<String> {
    output_of(Command::new(std::env::current_exe()?).args(arguments))
}

/// Runs a command to its end, and returns what it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

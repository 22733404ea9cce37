//! A long-running process on a node: its signals, its log and its use of resources.

use std::io::{self, Read};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::node::Shell;
use crate::{Node, wait_for, wait_until};

const LOG_LINES_SHOWN: usize = 60;

/// Killed on drop. Dropping one that has crashed or panicked fails the test.
pub struct Process {
    name: String,
    shell: Shell,
    /// Its id on its node, which behind `ssh` is not the child's.
    pid: u32,
    child: Mutex<Child>,
    log: NamedTempFile,
    end_expected: AtomicBool,
}

/// What a process holds.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Resident memory of its own, in bytes.
    pub private_bytes: u64,
    /// Resident shared memory, such as rings, in bytes.
    pub shared_bytes: u64,
    /// Open file descriptors.
    pub descriptors: u64,
    /// Those of the descriptors that are shared memory, such as a ring's segments.
    pub memory_files: u64,
    /// Memory mappings.
    pub mappings: u64,
    /// Processor time so far, to 10 ms.
    pub cpu: Duration,
}

impl Process {
    /// Starts `command`, a program and its arguments as shell words.
    pub fn start(node: &Node, name: &str, command: &str) -> Self {
        Self::start_in(node.shell(), name, command)
    }

    pub(crate) fn start_in(shell: &Shell, name: &str, command: &str) -> Self {
        let log = NamedTempFile::with_prefix("kvferry-test-log.").expect("a temporary file");
        let mut command = shell.command(&format!("echo $$; exec {command}"));
        command.stderr(log.as_file().try_clone().expect("a spare descriptor"));
        let mut child = spawn_for_good(command).expect("setpriv is installed");

        // Byte by byte, since what follows the line is the process's own output.
        let stdout = child.stdout.as_mut().expect("stdout is piped");
        let mut byte = [0];
        let line = std::iter::from_fn(|| stdout.read_exact(&mut byte).ok().map(|()| byte[0]));
        let line: String = line.take_while(|&byte| byte != b'\n').map(char::from).collect();
        let Ok(pid) = line.parse() else {
            let _ = child.kill().and_then(|()| child.wait());
            let log = std::fs::read_to_string(log.path()).unwrap_or_default();
            panic!("{name} did not start under {:?}: {line}{log}", shell.0);
        };
        let (name, shell, child) = (name.to_owned(), shell.clone(), Mutex::new(child));
        Self { name, shell, pid, child, log, end_expected: AtomicBool::new(false) }
    }

    /// Its id on its node.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Takes its standard input and output.
    pub fn take_pipes(&self) -> (ChildStdin, ChildStdout) {
        let mut child = self.child.lock();
        child.stdin.take().zip(child.stdout.take()).expect("the pipes are taken once")
    }

    /// All that it has written to standard error.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).expect("the log exists")).into()
    }

    /// Waits until the log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} logging {text:?}", self.name), || self.log().contains(text));
    }

    /// Sends the signal with this name, such as `HUP`, unless the process has ended.
    pub fn signal(&self, signal: &str) {
        // An id is not reused before its process has been waited for, which takes this lock.
        let mut child = self.child.lock();
        if child.try_wait().is_ok_and(|status| status.is_none()) {
            self.shell.output(&format!("kill -{signal} {}", self.pid), b"");
        }
    }

    /// Stops it, and returns once every thread has stopped.
    #[track_caller]
    pub fn freeze(&self) {
        self.signal("STOP");
        let running = format!("! grep -h ^State: /proc/{}/task/*/status | grep -v stop", self.pid);
        wait_until("a process stopping", || self.shell.output(&running, b"").status.success());
    }

    /// Lets it go on.
    pub fn thaw(&self) {
        self.signal("CONT");
    }

    /// Sends SIGTERM, and returns at once.
    pub fn terminate(&self) {
        self.end_expected.store(true, Relaxed);
        self.signal("TERM");
    }

    /// Sends SIGKILL, and returns once it is gone.
    #[track_caller]
    pub fn kill(&self) {
        if self.exit_status().is_none() {
            self.signal("KILL");
            self.wait_for_exit();
        }
    }

    /// How it ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("the child can be waited for")
    }

    /// Waits for an end that the test expects.
    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        self.end_expected.store(true, Relaxed);
        wait_for(&format!("{} exiting", self.name), || self.exit_status().ok_or("it still runs"))
    }

    /// What it holds now.
    #[track_caller]
    pub fn usage(&self) -> Usage {
        let script = format!(
            "cd /proc/{} && grep -e ^RssAnon -e ^RssShmem status && ls fd | wc -l && wc -l < maps \
             && ls -l fd | grep memfd: | wc -l && sed 's/.*) //' stat | cut -d' ' -f12,13",
            self.pid
        );
        let text = self.shell.run(&script, b"");
        let numbers: Vec<u64> = text.split_whitespace().flat_map(str::parse).collect();
        let [private, shared, descriptors, mappings, memory_files, user, system] = numbers[..]
        else {
            panic!("/proc said {text:?}");
        };
        let cpu = Duration::from_millis(10 * (user + system));
        Usage {
            private_bytes: private << 10,
            shared_bytes: shared << 10,
            descriptors,
            memory_files,
            mappings,
            cpu,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let died = self.exit_status().filter(|_| !self.end_expected.load(Relaxed));
        self.signal("KILL");
        let child = self.child.get_mut();
        let _ = child.kill().and_then(|()| child.wait());

        let (log, name) = (self.log(), &self.name);
        let crashed = died.is_some() || log.contains("panicked at");
        if (crashed || thread::panicking()) && !log.is_empty() {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            eprintln!("---- the log of {name}, process {} ----\n{tail}", self.pid);
        }
        if crashed {
            eprintln!("{name} crashed: {died:?}");
            assert!(thread::panicking(), "{name} crashed");
        }
    }
}

/// Spawns from a thread that lasts as long as this process, since the child dies with its thread.
fn spawn_for_good(command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (requests, queue) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, answer) in queue {
                let _ = answer.send(command.spawn());
            }
        });
        requests
    });
    let (answer, child) = mpsc::channel();
    SPAWNER.send((command, answer)).expect("the spawner runs for good");
    child.recv().expect("the spawner answers")
}

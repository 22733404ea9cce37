//! The driver's state and settings belong to a process, so each test runs this program again.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

const ROLE: &str = "ROLE_IN_TEST";

pub type Environment<'a> = &'a [(&'a str, &'a str)];

/// A part of a test that runs in a process of its own.
pub struct Role {
    test: &'static str,
    name: &'static str,
}

/// In the process that was started for this role, runs `body` and exits. A test declares all of its
/// roles before it starts any.
pub fn role<F: FnOnce()>(name: &'static str, body: F) -> Role {
    if std::env::var(ROLE).is_ok_and(|role| role == name) {
        body();
        eprintln!("{name} is done");
        std::process::exit(0);
    }
    // A closure's type is named after the function that it is in.
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    Role { test: path.split_once("::").unwrap().1, name }
}

/// Runs `body` in a new process, on a new machine.
pub fn alone<F: FnOnce()>(environment: Environment, body: F) {
    let role = role("main", body);
    role.assert_passed(role.on_new_machine(environment));
}

impl Role {
    pub fn on_new_machine(&self, environment: Environment) -> Output {
        let dir = tempfile::tempdir().unwrap();
        let library = std::env::current_exe().unwrap().with_file_name("libkvferry_gpu_emulator.so");
        assert!(library.exists(), "a real driver must not stand in for {library:?}");
        symlink(library, dir.path().join("libcuda.so")).unwrap();
        let mut command = self.command();
        command.env_clear().env(ROLE, self.name).env("LD_LIBRARY_PATH", dir.path());
        command.env("EMULATED_GPU_DIR", dir.path()).current_dir(dir.path());
        command.envs(environment.iter().copied()).output().unwrap()
    }

    /// Runs the role to its end, on the caller's machine.
    pub fn run(&self, environment: Environment) {
        self.assert_passed(self.command().envs(environment.iter().copied()).output().unwrap());
    }

    /// Starts the role on the caller's machine.
    pub fn start(&self) -> Peer {
        Peer(self.command().stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn command(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([self.test, "--exact", "--nocapture"]).env(ROLE, self.name);
        command.stdout(Stdio::null());
        command
    }

    fn assert_passed(&self, output: Output) {
        let log = String::from_utf8_lossy(&output.stderr);
        let is_done = log.contains(&format!("{} is done", self.name));
        assert!(output.status.success() && is_done, "{}\n{log}", output.status);
    }
}

/// A running role, which is killed when this is dropped.
pub struct Peer(Child);

impl Peer {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Lets the role go on to its next [`say`], and returns what it says.
    pub fn ask(&mut self) -> String {
        writeln!(self.0.stdin.as_mut().unwrap()).unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// In a started role: waits to be asked, then answers with the result of `step`.
pub fn say(step: impl FnOnce() -> String) {
    std::io::stdin().read_line(&mut String::new()).unwrap();
    eprintln!("{}", step());
}

pub fn smi_text(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_emulated-smi")).args(arguments).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

pub fn smi() -> Value {
    serde_json::from_str(&smi_text(&[])).unwrap()
}

/// The setting with which [`traced`] works.
pub const TRACE: (&str, &str) = ("EMULATED_GPU_TRACE", "trace");

/// The trace's lines for one function.
pub fn traced(call: &str) -> Vec<Value> {
    let trace = std::fs::read_to_string(TRACE.1).unwrap();
    let lines = trace.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["call"] == call).collect()
}

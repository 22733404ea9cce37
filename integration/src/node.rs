//! A place where processes run. Everything that happens on one goes through its shell.

use std::any::Any;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

/// A command prefix that runs its one further argument as a shell script, such as `sh -c` or `ssh HOST`.
#[derive(Clone, Debug)]
pub(crate) struct Shell(pub Vec<String>);

impl Shell {
    /// This machine's shell, behind the words of `wrapper`.
    pub fn local(wrapper: &str) -> Self {
        Self(wrapper.split_whitespace().chain(["sh", "-c"]).map(String::from).collect())
    }

    /// The kernel kills the command when the thread that spawned it ends.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).args(&self.0);
        command.arg(format!("PATH=$PATH:/usr/sbin:/sbin; {script}"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    pub fn output(&self, script: &str, input: &[u8]) -> Output {
        let mut child =
            self.command(script).stderr(Stdio::piped()).spawn().expect("setpriv is installed");
        // A script that fails before it reads says why in its output.
        let _ = child.stdin.take().expect("stdin is piped").write_all(input);
        child.wait_with_output().expect("the shell can be waited for")
    }

    #[track_caller]
    pub fn run(&self, script: &str, input: &[u8]) -> String {
        let Output { status, stdout, stderr } = self.output(script, input);
        assert!(status.success(), "`{script}`: {status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8_lossy(&stdout).trim().to_owned()
    }
}

/// Makes `word` one word of a shell script.
pub fn quote(word: impl AsRef<str>) -> String {
    format!("'{}'", word.as_ref().replace('\'', r"'\''"))
}

/// The programs that tests run on a node.
#[derive(Clone, Copy, Debug)]
pub enum Program {
    /// `kvferry`, or what `KVFERRY_BIN` names.
    Kvferry,
    /// `kvferry-test-worker`, or what `KVFERRY_TEST_WORKER` names.
    Worker,
}

impl Program {
    /// The program's file name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvferry => "kvferry",
            Self::Worker => "kvferry-test-worker",
        }
    }

    /// Where it is on this machine: beside the running executable, or above its `deps` folder.
    pub fn path(self) -> PathBuf {
        let variable = match self {
            Self::Kvferry => "KVFERRY_BIN",
            Self::Worker => "KVFERRY_TEST_WORKER",
        };
        if let Some(path) = std::env::var_os(variable) {
            return std::path::absolute(path).expect("the variable names a path");
        }
        let this = std::env::current_exe().expect("the executable has a path");
        let mut beside = this.ancestors().skip(1).take(2).map(|dir| dir.join(self.name()));
        beside.find(|path| path.is_file()).unwrap_or_else(|| {
            panic!("no {}: run `cargo build --release --workspace`, or set {variable}", self.name())
        })
    }
}

/// A machine or network namespace, with a temporary folder. Clones share it.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    shell: Shell,
    ip: IpAddr,
    dir: String,
    programs: Option<PathBuf>,
    _home: Box<dyn Any + Send + Sync>,
}

impl Node {
    /// This machine, at 127.0.0.1.
    pub fn loopback() -> Self {
        Self::new(Shell::local("").0, Ipv4Addr::LOCALHOST.into(), None, ())
    }

    /// A node that other nodes reach at `ip`.
    ///
    /// `prefix` is a command that runs its one further argument as a shell script there and passes
    /// the three standard streams through, such as `ssh HOST`. `programs` is the node's folder of
    /// [`Program`]s, unless it sees this machine's files. `home`, such as a virtual machine, is
    /// dropped after the node's last process.
    pub fn new(
        prefix: impl IntoIterator<Item: Into<String>>,
        ip: IpAddr,
        programs: Option<&Path>,
        home: impl Any + Send + Sync,
    ) -> Self {
        let shell = Shell(prefix.into_iter().map(Into::into).collect());
        let dir = shell.run("mktemp -d /tmp/kvferry-test.XXXXXXXX", b"");
        let programs = programs.map(Path::to_owned);
        Self(Arc::new(Inner { shell, ip, dir, programs, _home: Box::new(home) }))
    }

    /// Where other nodes reach this one.
    pub fn ip(&self) -> IpAddr {
        self.0.ip
    }

    /// A new, empty folder on the node, which goes when the node does.
    pub fn new_dir(&self) -> String {
        self.run(&format!("mktemp -d {}/XXXXXX", self.0.dir))
    }

    /// The program's path on the node, quoted for a script.
    pub fn program(&self, program: Program) -> String {
        let there = self.0.programs.as_ref().map(|dir| dir.join(program.name()));
        quote(there.unwrap_or_else(|| program.path()).to_string_lossy())
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.0.shell.run(script, b"")
    }

    /// Runs a script that may fail.
    pub fn output(&self, script: &str) -> Output {
        self.0.shell.output(script, b"")
    }

    /// Writes a file that is private to the node's user.
    #[track_caller]
    pub fn write(&self, path: &str, contents: &[u8]) {
        self.0.shell.run(&format!("umask 077; cat > {}", quote(path)), contents);
    }

    pub(crate) fn shell(&self) -> &Shell {
        &self.0.shell
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shell.output(&format!("rm -rf {}", quote(&self.dir)), b"");
    }
}

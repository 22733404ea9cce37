//! The two places between which bytes move: loopback twice, two network namespaces, or two hosts.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::choices::Congestion;
use crate::process::{Process, kvferry, output_of};
use crate::protocol::ToNode;
use crate::status::Status;

/// The hidden subcommand that the benchmark's own processes run.
const CHILD: &str = "bench-child";

/// A machine to log in to, and its address on the network under test.
#[derive(Clone, Debug)]
pub struct Host {
    login: String,
    ip: IpAddr,
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (login, ip) = text.rsplit_once('=').unwrap_or_default();
        match ip.trim().parse() {
            Ok(ip) if !login.trim().is_empty() => Ok(Self { login: login.trim().into(), ip }),
            _ => Err("write what ssh takes, then the address to test, as in me@a=10.0.0.1".into()),
        }
    }
}

/// How to run a program at a site.
#[derive(Clone)]
enum Door {
    /// On this machine, behind these words.
    Prefix(Vec<String>),
    Ssh {
        login: String,
        dir: String,
    },
}

impl Door {
    fn command(&self, words: &[String]) -> Command {
        let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
        let words = match self {
            Self::Prefix(prefix) => [prefix, words].concat(),
            Self::Ssh { login, dir } => {
                let words: Vec<_> = words.iter().map(quote).collect();
                let line = format!("cd {} && exec {}", quote(dir), words.join(" "));
                strings(["ssh", "-T", "-o", "BatchMode=yes", "--", login, &line])
            }
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// Starts one of the benchmark's own processes, with further `NAME=value` variables.
    fn child(&self, name: &str, role: &str, variables: &[String]) -> Result<Process> {
        let (binary, inherited) = match self {
            Self::Prefix(_) => (std::env::current_exe()?.display().to_string(), Vec::new()),
            Self::Ssh { .. } => ("./kvferry".into(), settings_in_environment()),
        };
        // `env` would take a path with `=` in it for a variable.
        let run = strings(["sh", "-c", r#"exec "$@""#, "sh", &binary, CHILD, role]);
        Process::spawn(
            name,
            self.command(&[&strings(["env"]), &inherited, variables, &run].concat()),
        )
    }

    fn run(&self, line: &str) -> Result<String> {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        output_of(&mut self.command(&words))
    }
}

/// What a local child would inherit, for one on another host.
fn settings_in_environment() -> Vec<String> {
    let all =
        std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let ours = |pair: &String| pair.starts_with("KVFERRY_") || pair.starts_with("UCX_");
    all.filter(ours).filter(|pair| !pair.starts_with("KVFERRY_NIXL_DIR=")).collect()
}

pub fn strings<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

pub struct Site {
    door: Door,
    node: Process,
    pub ip: IpAddr,
    pub interface: String,
    /// The folder that both sites' agents take their identity from.
    pub identity: PathBuf,
}

/// The source's site, then the sink's.
pub type Sites = [Rc<Site>; 2];

impl Site {
    pub fn loopback() -> Result<Sites> {
        let side = || {
            let door = Door::Prefix(Vec::new());
            anyhow::Ok((door.child("node", "node", &[])?, door, Ipv4Addr::LOCALHOST.into()))
        };
        Self::pair([side()?, side()?])
    }

    pub fn hosts(hosts: &[Host; 2], dir: &str) -> Result<Sites> {
        let side = |Host { login, ip }: &Host| {
            let door = Door::Ssh { login: login.clone(), dir: dir.into() };
            anyhow::Ok((door.child(&format!("node on {login}"), "node", &[])?, door, *ip))
        };
        Self::pair([side(&hosts[0])?, side(&hosts[1])?])
    }

    /// Two namespaces joined by a veth pair and by nothing else. They have no names, so they vanish
    /// with their processes however the benchmark ends.
    pub fn namespaces(congestion: Congestion) -> Result<Sites> {
        Self::pair(namespaces(congestion).context(
            "cannot make two network namespaces, which takes iproute2, util-linux, and either root \
             or unprivileged user namespaces",
        )?)
    }

    fn pair(sides: [(Process, Door, IpAddr); 2]) -> Result<Sites> {
        let dir = tempfile::tempdir()?;
        kvferry(&["certs".as_ref(), dir.path().as_ref()])?;
        let mut files = Vec::new();
        for name in strings(["ca.crt", "tls.crt", "tls.key"]) {
            let text = std::fs::read_to_string(dir.path().join(&name))?;
            files.push((name, text));
        }
        let [source, sink] = sides.map(|(node, door, ip)| {
            let interface = node.call(ToNode::Interface(ip))?;
            let identity = node.call(ToNode::Identity(files.clone()))?;
            anyhow::Ok(Rc::new(Self { door, node, ip, interface, identity }))
        });
        Ok([source?, sink?])
    }

    pub fn worker(&self, name: &str, variables: &[String]) -> Result<Process> {
        self.door.child(name, "worker", variables)
    }

    /// Starts a shell command that answers as a mover.
    pub fn program(&self, name: &str, line: &str) -> Result<Process> {
        Process::spawn(name, self.door.command(&strings(["sh", "-c", &format!("exec {line}")])))
    }

    pub fn agent(self: &Rc<Self>, flags: &[String]) -> Result<Agent> {
        let listen = std::net::SocketAddr::new(self.ip, 0).to_string();
        let flags = [&strings(["--listen", &listen]), flags].concat();
        let (socket, pid) = self.node.call(ToNode::StartAgent(flags))?;
        Ok(Agent { socket, pid, owner: Some(self.clone()) })
    }

    pub fn status(&self, agent: &Agent) -> Result<Status> {
        Ok(serde_json::from_str(&self.node.call::<String>(ToNode::Status(agent.socket.clone()))?)?)
    }

    /// The CPU seconds that these processes have used, unless one of them cannot be seen.
    pub fn cpu(&self, pids: &[i32]) -> Option<f64> {
        self.node.call(ToNode::Cpu(pids.into())).ok()
    }
}

fn namespaces(congestion: Congestion) -> Result<[(Process, Door, IpAddr); 2]> {
    let root = nix::unistd::geteuid().is_root();
    let enter = |pid: i32, which: &[&str]| {
        let user = if root { &[][..] } else { &["--user", "--preserve-credentials"] };
        let words = [&["nsenter", "--target", &pid.to_string()], user, which].concat().join(" ");
        words.split(' ').map(String::from).collect::<Vec<_>>()
    };
    let start = |outer: Vec<String>, flags: Vec<String>| {
        let unshare = [outer, strings(["unshare", "--net", "--mount"]), flags].concat();
        let node = Door::Prefix(unshare).child("node", "node", &[])?;
        let pid: i32 = node.call(ToNode::Pid)?;
        anyhow::Ok((node, Door::Prefix(enter(pid, &["--net", "--mount", "--wd"])), pid))
    };
    let first = start(Vec::new(), if root { Vec::new() } else { strings(["--map-root-user"]) })?;
    let second = start(if root { Vec::new() } else { enter(first.2, &[]) }, Vec::new())?;
    let peer = second.2;
    first
        .1
        .run(&format!("ip link add kv mtu 9000 type veth peer name kv mtu 9000 netns {peer}"))?;

    let sides = [(first, 1), (second, 2)]
        .map(|((node, door, _), last)| (node, door, IpAddr::from([10, 74, 70, last])));
    for (_, door, ip) in &sides {
        // UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
        door.run("mount -t sysfs sysfs /sys")?;
        door.run(&format!("ip address add {ip}/24 dev kv"))?;
        door.run("ip link set lo up")?;
        door.run("ip link set kv up")?;
        door.run(&format!("ip route replace 10.74.70.0/24 dev kv congctl {congestion}"))?;
    }
    // UCX skips an interface whose carrier is not up yet.
    let deadline = Instant::now() + Duration::from_secs(10);
    for (_, door, _) in &sides {
        while !door.run("ip link show kv")?.contains("state UP") {
            ensure!(Instant::now() < deadline, "the veth pair did not come up");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(sides)
}

/// An agent, which is stopped on drop if the benchmark started it.
pub struct Agent {
    pub socket: PathBuf,
    /// 0 if it is in another process namespace.
    pub pid: i32,
    owner: Option<Rc<Site>>,
}

impl Agent {
    pub fn running_at(socket: &std::path::Path) -> Result<Self> {
        use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

        let stream = std::os::unix::net::UnixStream::connect(socket).with_context(|| {
            format!("no agent answers on {socket:?}: start one, or leave out --agents")
        })?;
        Ok(Self {
            socket: socket.into(),
            pid: getsockopt(&stream, PeerCredentials)?.pid(),
            owner: None,
        })
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(site) = &self.owner {
            // If the node is gone, its agents have died with it.
            let _ = site.node.tell(ToNode::StopAgent(self.pid));
        }
    }
}

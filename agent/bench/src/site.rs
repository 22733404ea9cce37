//! The two places between which bytes move: loopback twice, two network namespaces, or two hosts.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::rc::Rc;
use std::str::FromStr;

use anyhow::{Context, Result};

use crate::choices::Congestion;
use crate::door::{Door, strings};
use crate::namespaces::{self, Link};
use crate::process::{Process, kvferry};

use crate::protocol::{ThreadTimes, ToNode};
use crate::status::Status;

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

pub struct Site {
    pub door: Door,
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

    pub fn namespaces(link: Link, congestion: Congestion) -> Result<Sites> {
        Self::pair(namespaces::create(link, congestion)?.map(|it| (it.node, it.door, it.ip)))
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

    pub fn thread_times(&self, agent: &Agent) -> Result<ThreadTimes> {
        self.node.call(ToNode::Threads(agent.pid))
    }

    /// The CPU seconds that these processes have used, unless one of them cannot be seen.
    pub fn cpu(&self, pids: &[i32]) -> Option<f64> {
        self.node.call(ToNode::Cpu(pids.into())).ok()
    }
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

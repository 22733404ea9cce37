//! Starts a site's agents, reads its processes' clocks, and delays its link.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{answer, relay};
use crate::process::kvferry;
use crate::protocol::{ThreadTimes, ToNode};

/// Long enough to load NIXL and CUDA from a cold disk.
const STARTUP: Duration = Duration::from_secs(60);

pub struct Node {
    agents: Vec<Agent>,
    started: usize,
    dir: TempDir,
}

struct Agent(Child);

impl Drop for Agent {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Node {
    pub fn new() -> Result<Self> {
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let dir = tempfile::Builder::new().prefix("kvferry-bench-").permissions(mode).tempdir()?;
        Ok(Self { agents: Vec::new(), started: 0, dir })
    }

    pub fn handle(&mut self, request: ToNode) -> Result<Value> {
        match request {
            ToNode::Status(socket) => {
                let [status, json, flag] = ["status", "--json", "--socket"].map(OsStr::new);
                answer(kvferry(&[status, json, flag, socket.as_ref()])?)
            }
            ToNode::Pid => answer(std::process::id()),
            ToNode::Interface(ip) => answer(interface(ip)?),
            ToNode::Identity(files) => {
                for (name, text) in files {
                    let path = self.dir.path().join(name);
                    let mut file =
                        File::options().write(true).create_new(true).mode(0o600).open(path)?;
                    file.write_all(text.as_bytes())?;
                }
                answer(self.dir.path())
            }
            ToNode::StartAgent(flags) => answer(self.start_agent(&flags)?),
            ToNode::StopAgent(pid) => {
                self.agents.retain(|agent| agent.0.id() as i32 != pid);
                answer(())
            }
            ToNode::Relay { devices, one_way } => answer(relay::start(&devices, one_way)?),
            ToNode::Threads(pid) => answer(thread_times(pid)?),
            ToNode::Cpu(pids) => answer(pids.into_iter().map(cpu).sum::<Result<f64>>()?),
        }
    }

    fn start_agent(&mut self, flags: &[String]) -> Result<(PathBuf, u32)> {
        self.started += 1;
        let socket = self.dir.path().join(format!("{}.sock", self.started));
        let log = socket.with_extension("log");
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench-child", "agent", "--"]).args(flags);
        command.arg("--socket").arg(&socket).arg("--identity").arg(self.dir.path());
        // These belong to the machine's real agent.
        for name in ["KVFERRY_ADVERTISE", "KVFERRY_ALLOW_PEERS", "KVFERRY_METRICS"] {
            command.env_remove(name);
        }
        let file = File::create(&log)?;
        if std::env::var_os("RUST_LOG").is_none() {
            command.stdout(file.try_clone()?).stderr(file);
        }
        let mut agent = Agent(command.stdin(Stdio::null()).spawn()?);
        let deadline = Instant::now() + STARTUP;
        while !socket.exists() {
            if let Some(status) = agent.0.try_wait()? {
                bail!("the agent did not start ({status}): {}", fs::read_to_string(&log)?.trim());
            }
            ensure!(Instant::now() < deadline, "the agent was not ready within {STARTUP:?}");
            std::thread::sleep(Duration::from_millis(5));
        }
        let pid = agent.0.id();
        self.agents.push(agent);
        Ok((socket, pid))
    }
}

fn cpu(pid: i32) -> Result<f64> {
    ensure!(pid > 0, "the process is in another namespace");
    Ok(Duration::from(clock_gettime(clock_getcpuclockid(Pid::from_raw(pid))?)?).as_secs_f64())
}

fn thread_times(pid: i32) -> Result<ThreadTimes> {
    let mut times = ThreadTimes::default();
    for task in fs::read_dir(format!("/proc/{pid}/task"))? {
        let task = task?.path();
        let stats = fs::read_to_string(task.join("schedstat"))?;
        let seconds = stats.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9;
        if task.ends_with(pid.to_string()) {
            times.front = seconds;
        } else if fs::read_to_string(task.join("comm"))?.starts_with("kvferry-move") {
            times.cards += seconds;
        }
    }
    Ok(times)
}

fn interface(ip: IpAddr) -> Result<String> {
    let found = nix::ifaddrs::getifaddrs()?.find(|interface| {
        interface.address.is_some_and(|address| {
            address.as_sockaddr_in().is_some_and(|v4| v4.ip() == ip)
                || address.as_sockaddr_in6().is_some_and(|v6| v6.ip() == ip)
        })
    });
    Ok(found.with_context(|| format!("no interface has the address {ip}"))?.interface_name)
}

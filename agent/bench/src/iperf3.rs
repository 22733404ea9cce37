//! One run of iperf3 between two namespaces.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::door::strings;
use crate::site::Site;

/// Sends `bytes` in all over new TCP connections, and returns the bytes a second that arrived.
pub fn rate(from: &Site, to: &Site, bytes: usize, connections: usize) -> Result<f64> {
    let ip = to.ip.to_string();
    let listen = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", &ip];
    let words = [strings(["setpriv", "--pdeathsig", "KILL"]), strings(listen)].concat();
    let mut server =
        Server(to.door.command(&words).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
    // The pipe stays open to the end, since the server goes on writing to it.
    let mut log = BufReader::new(server.0.stdout.take().expect("it was piped")).lines();
    let listening = log.by_ref().map_while(Result::ok).any(|line| line.contains("listening"));
    ensure!(listening, "iperf3 did not start: is it installed?");

    let client = format!("iperf3 --json --client {ip} --bytes {bytes} --parallel {connections}");
    let report: Value = serde_json::from_str(&from.door.run(&client)?)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("iperf3 failed: {}", report["error"]))? / 8.0)
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

//! The TCP connections that real agents hand to workers, which the tests play on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use kvferry::Transport;
use kvferry_agent::protocol::Status;
use kvferry_core::wire::channel::{Connection, Role};
use kvferry_core::wire::codec::push_frame;
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Open, ToAgent, ToWorker};
use kvferry_core::wire::socket::Incoming;
use kvferry_core::wire::{Hello, LegId, PoolId, RequestId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

const KVFERRY: &str = env!("CARGO_BIN_EXE_kvferry");
const POOL: PoolId = PoolId(1);
const PATIENCE: Duration = Duration::from_secs(20);

/// A folder with an identity in it.
fn cluster() -> TempDir {
    let dir = TempDir::new().unwrap();
    let made = Command::new(KVFERRY).arg("certs").arg(dir.path().join("identity")).output();
    assert!(made.unwrap().status.success());
    dir
}

struct Agent {
    process: Child,
    socket: PathBuf,
}

impl Agent {
    fn start(dir: &Path, listen: &str, transport: &str) -> Self {
        let socket = dir.join(format!("{}.sock", fastrand::u32(..)));
        let process = Command::new(KVFERRY)
            .args(["agent", "--listen", listen, "--connections", "3", "--transport", transport])
            .args([Path::new("--identity"), &dir.join("identity"), Path::new("--socket"), &socket])
            .stdout(Stdio::null())
            .spawn();
        let agent = Self { process: process.unwrap(), socket };
        let began = Instant::now();
        while UnixStream::connect(&agent.socket).is_err() {
            assert!(began.elapsed() < PATIENCE, "the agent has not started");
            sleep(Duration::from_millis(10));
        }
        agent
    }

    fn pair(dir: &Path, transports: [&str; 2]) -> [Self; 2] {
        transports.map(|transport| Self::start(dir, "127.0.0.1:0", transport))
    }

    fn status(&self) -> Status {
        let mut command = Command::new(KVFERRY);
        let output = command.args(["status", "--json", "--socket"]).arg(&self.socket).output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A worker with one pool.
struct Worker {
    stream: UnixStream,
    incoming: Incoming,
}

impl Worker {
    fn attach(agent: &Agent) -> Self {
        let stream = UnixStream::connect(&agent.socket).unwrap();
        let mut worker = Self { stream, incoming: Incoming::default() };
        worker.say(&Hello::default());
        worker.frame::<Hello>();
        worker.say(&ToAgent::Register { pool: POOL, gpu: None, host_ring: None });
        while !matches!(worker.hear(), ToWorker::Registered { .. }) {}
        worker.incoming.fds.clear();
        worker
    }

    fn say(&mut self, message: &impl Serialize) {
        let mut bytes = Vec::new();
        push_frame(message, &mut bytes);
        self.stream.write_all(&bytes).unwrap();
    }

    fn frame<T: DeserializeOwned>(&mut self) -> T {
        loop {
            if let Some(message) = self.incoming.frames.pop().unwrap() {
                return message;
            }
            if let Err(cause) = self.incoming.fill(&self.stream) {
                assert_eq!(cause.kind(), ErrorKind::WouldBlock);
                sleep(Duration::from_millis(1));
            }
        }
    }

    fn hear(&mut self) -> ToWorker {
        let began = Instant::now();
        loop {
            match self.frame() {
                ToWorker::Heartbeat => self.say(&ToAgent::Heartbeat),
                message => return message,
            }
            assert!(began.elapsed() < PATIENCE, "the agent says nothing");
        }
    }

    fn pull(&mut self, agent: SocketAddr) {
        let (id, request) = (RequestId(0), Payload(Vec::new()));
        let open = Open { source: POOL, id, priority: 0, eager: true, direct: false, request };
        self.say(&ToAgent::Open { leg: LegId(1), pool: POOL, agent, open });
    }

    fn connections(&mut self) -> [(Connection, TcpStream); 3] {
        [(); 3].map(|()| match self.hear() {
            ToWorker::Connection(it) => {
                (*it, self.incoming.fds.pop_front().flatten().unwrap().into())
            }
            other => panic!("{other:?} is no connection"),
        })
    }
}

/// Whether the other end closes the connection in time.
fn is_closed(stream: &mut TcpStream) -> bool {
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
    let outcome = stream.read_to_end(&mut Vec::new());
    outcome.map_or_else(|cause| cause.kind() == ErrorKind::ConnectionReset, |_| true)
}

#[test]
fn workers_get_matching_keys_and_the_only_copies_of_untouched_connections() {
    let dir = cluster();
    for transport in ["tls", "plain"] {
        let [sink, source] = Agent::pair(dir.path(), [transport, "quic,plain,tls"]);
        let address = source.status().address;
        let [mut pulling, mut offering] = [&sink, &source].map(Worker::attach);
        pulling.pull(address);
        let (near, far) = (pulling.connections(), offering.connections());
        assert_eq!(pulling.hear(), ToWorker::Reroute { leg: LegId(1), channel: near[0].0.channel });

        for (ours, mut stream) in near {
            let port = stream.local_addr().unwrap();
            let (theirs, other) = far.iter().find(|it| it.1.peer_addr().unwrap() == port).unwrap();
            assert_eq!(ours.role, Role::Pulling { agent: address, source: POOL });
            assert_eq!(theirs.role, Role::Offering { pool: POOL });
            assert_eq!(ours.keys.is_some(), transport == "tls");
            let crossed = theirs.keys.as_ref().map(|keys| (&keys.receive, &keys.send));
            assert_eq!(ours.keys.as_ref().map(|keys| (&keys.send, &keys.receive)), crossed);
            assert!(stream.nodelay().unwrap() && other.nodelay().unwrap());
            assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);

            stream.write_all(b"first").unwrap();
            drop(stream);
            let (mut other, mut bytes) = (other, Vec::new());
            other.set_nonblocking(false).unwrap();
            other.set_read_timeout(Some(PATIENCE)).unwrap();
            other.read_to_end(&mut bytes).unwrap();
            assert_eq!(bytes, b"first");
        }

        drop(offering);
        let ToWorker::ChannelDown { error, retry: false, .. } = pulling.hear() else { panic!() };
        assert_eq!(error.kind(), kvferry::ErrorKind::SourceLost);
    }
}

#[test]
fn strangers_are_dropped_and_shut_no_member_out() {
    let dir = cluster();
    let [sink, source] = Agent::pair(dir.path(), ["tls", "tls"]);
    let address = source.status().address;
    for nonsense in
        [&b"GET / HTTP/1.1\r\n"[..], &[22, 3, 3, 255, 255], &[22, 3, 3, 0, 4, 9, 0, 0, 0]]
    {
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(nonsense).unwrap();
        assert!(is_closed(&mut stranger), "{nonsense:?}");
    }
    let mut silent: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    let [mut pulling, _offering] = [&sink, &source].map(Worker::attach);
    pulling.pull(address);
    pulling.connections();
    assert!(is_closed(&mut silent[0]));
}

#[test]
fn an_agent_whose_tcp_port_is_taken_steps_down_and_its_peers_follow() {
    let (dir, taken) = (cluster(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    let source = Agent::start(dir.path(), &address.to_string(), "tls,quic");
    let sink = Agent::start(dir.path(), "127.0.0.1:0", "tls,quic");
    let Status { transports, stepped_down, .. } = source.status();
    assert_eq!((transports, stepped_down.unwrap().from), (vec![Transport::Quic], Transport::Tls));

    let mut pulling = Worker::attach(&sink);
    pulling.pull(address);
    assert_eq!(pulling.hear(), ToWorker::Carried { leg: LegId(1), transport: Transport::Quic });
}

/// An address that passes one caller's UDP on to `agent`, and leaves TCP unanswered.
fn firewall(agent: SocketAddr) -> TcpListener {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind(tcp.local_addr().unwrap()).unwrap();
    std::thread::spawn(move || {
        let (mut packet, mut caller) = (vec![0; 1 << 16], agent);
        while let Ok((len, from)) = udp.recv_from(&mut packet) {
            let to = if from == agent { caller } else { agent };
            caller = if from == agent { caller } else { from };
            let _ = udp.send_to(&packet[..len], to);
        }
    });
    tcp
}

#[test]
fn where_tcp_is_dropped_a_list_steps_down_and_a_single_transport_fails() {
    let dir = cluster();
    for transport in ["tls,quic", "tls"] {
        let [sink, source] = Agent::pair(dir.path(), [transport; 2]);
        let firewall = firewall(source.status().address);
        let (mut pulling, began) = (Worker::attach(&sink), Instant::now());
        pulling.pull(firewall.local_addr().unwrap());
        match (transport, pulling.hear()) {
            ("tls,quic", ToWorker::Carried { transport: Transport::Quic, .. }) => {
                assert!(began.elapsed() < Duration::from_secs(3));
                let step = sink.status().peer_details.remove(0).stepped_down.unwrap();
                assert!(step.why.contains("TCP port"), "{step:?}");
            }
            ("tls", ToWorker::Failed { error, .. }) => {
                assert_eq!(error.kind(), kvferry::ErrorKind::Transport);
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn agents_with_no_transport_in_common_say_so() {
    let dir = cluster();
    let [sink, source] = Agent::pair(dir.path(), ["tls,plain", "quic"]);
    let mut pulling = Worker::attach(&sink);
    pulling.pull(source.status().address);
    let ToWorker::Failed { error, .. } = pulling.hear() else { panic!() };
    assert_eq!(error.kind(), kvferry::ErrorKind::Incompatible);
    assert!(error.to_string().contains("uses tls,plain and"), "{error}");
}

//! The plane of `tls` and `plain`. It only makes and authenticates TCP connections: the workers that
//! are given them move the bytes.

mod dial;
mod handshake;
mod listen;
mod secrets;

use std::cell::RefCell;
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;

pub use self::listen::bind;
use super::plane::{Done, Front, Job, Plane};
use crate::identity::Identity;
use crate::protocol::limits;

pub struct Sockets {
    identity: Rc<RefCell<Identity>>,
    /// The address that the agent listens on, which it also dials from.
    ip: IpAddr,
    silence: Duration,
    /// `None` once it is served, and for an agent with neither transport.
    listener: Option<tokio::net::TcpListener>,
}

impl Sockets {
    pub fn new(
        identity: Rc<RefCell<Identity>>,
        ip: IpAddr,
        listener: Option<TcpListener>,
        silence: Duration,
    ) -> std::io::Result<Self> {
        let listener = listener.map(tokio::net::TcpListener::from_std).transpose()?;
        Ok(Self { identity, ip, silence, listener })
    }
}

impl Plane for Sockets {
    fn serve(&mut self, front: &Rc<dyn Front>) {
        if let Some(listener) = self.listener.take() {
            spawn_local(listen::serve(listener, self.identity.clone(), front.clone()));
        }
    }

    fn takes(&self, job: &Job) -> bool {
        matches!(job, Job::Connect(_))
    }

    fn start(&mut self, job: Job, front: &Rc<dyn Front>) -> Option<Done> {
        let Job::Connect(connect) = job else { unreachable!("it takes nothing else") };
        let (tls, from) = (self.identity.borrow().channel_client_config(), self.ip);
        let front = front.clone();
        let wait = match connect.last_resort {
            true => limits::last_connect_wait(self.silence),
            false => limits::CONNECT_WAIT,
        };
        spawn_local(async move { front.report(dial::connect_all(connect, from, tls, wait).await) });
        None
    }
}

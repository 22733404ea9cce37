//! Why a link has ended, in the words that a pull's caller is given.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Error, ErrorKind};
use quinn::{Connection, ConnectionError, TransportErrorCode, VarInt};

/// A reason must fit one packet.
const REASON_CHARS: usize = 256;

#[derive(Debug)]
pub(super) struct Loss {
    pub error: Error,
    /// Whether the peer's host has answered that it knows the connection no more.
    pub refused: bool,
    /// Whether a pause of this agent could be the cause.
    pub lapsed: bool,
}

impl Loss {
    pub fn of(peer: SocketAddr, cause: &ConnectionError) -> Self {
        let is_tls = |code: TransportErrorCode| (0x100..0x200).contains(&u64::from(code));
        let distrust = |who: &str, detail: String| {
            let why = format!(
                "{who} certificate ({detail}): both need valid ones from the same cluster's authority"
            );
            (ErrorKind::PeerRefused, why)
        };
        let (kind, why) = match cause {
            ConnectionError::TransportError(error) if is_tls(error.code) => {
                distrust("shows no acceptable", text(error.reason.as_bytes()))
            }
            ConnectionError::ConnectionClosed(close) if is_tls(close.error_code) => {
                distrust("refuses this agent's", text(&close.reason))
            }
            ConnectionError::ConnectionClosed(close)
                if close.error_code == TransportErrorCode::CONNECTION_REFUSED =>
            {
                let why = "is shutting down, or has too many handshakes in progress; retry";
                (ErrorKind::PeerUnavailable, why.into())
            }
            ConnectionError::ApplicationClosed(close) => {
                let code = u16::try_from(close.error_code.into_inner()).unwrap_or(0);
                let kind = match ErrorKind::from(code) {
                    ErrorKind::Closed | ErrorKind::Other => ErrorKind::PeerUnavailable,
                    kind => kind,
                };
                (kind, format!("has closed the connection: {}", text(&close.reason)))
            }
            ConnectionError::TimedOut => return Self::silent(peer),
            ConnectionError::Reset => (ErrorKind::PeerUnavailable, "has restarted".into()),
            other => (
                ErrorKind::PeerUnavailable,
                format!("is lost: {}", text(other.to_string().as_bytes())),
            ),
        };
        let answered =
            matches!(cause, ConnectionError::Reset | ConnectionError::ApplicationClosed(_));
        let error = kind.because(format!("the agent at {peer} {why}"));
        let lapsed = matches!(cause, ConnectionError::Reset);
        Self { error, refused: answered && kind == ErrorKind::PeerUnavailable, lapsed }
    }

    /// One that this agent has decided on.
    pub fn own(error: Error) -> Self {
        Self { error, refused: false, lapsed: false }
    }

    /// The peer is most likely well, so what it has not answered is worth asking again.
    pub fn paused(peer: SocketAddr, pause: Duration) -> Self {
        let error = ErrorKind::AgentUnavailable.because(format!(
            "this node's agent was paused for {pause:.1?}, and so lost its link to the agent at \
             {peer}; retry, or raise --silence on both"
        ));
        Self { error, refused: true, lapsed: false }
    }

    pub fn silent(peer: SocketAddr) -> Self {
        let why = format!(
            "the agent at {peer} has not answered for as long as --silence allows: it is dead or frozen, or UDP does not reach it"
        );
        Self { error: ErrorKind::PeerUnavailable.because(why), refused: false, lapsed: true }
    }

    /// What ended the connection or else `error`, for which it is closed now.
    pub fn closing(connection: &Connection, peer: SocketAddr, error: Error) -> Self {
        if let Some(cause) = connection.close_reason() {
            return Self::of(peer, &cause);
        }
        close(connection, &error);
        let error =
            error.kind().because(format!("the link to the agent at {peer} failed: {error}"));
        Self::own(error)
    }
}

pub fn close(connection: &Connection, error: &Error) {
    let (code, reason) = farewell(error);
    connection.close(code, &reason);
}

pub(super) fn farewell(error: &Error) -> (VarInt, Vec<u8>) {
    let reason: String = error.to_string().chars().take(REASON_CHARS).collect();
    (u16::from(error.kind()).into(), reason.into_bytes())
}

/// A stream has failed. If its connection has too, that has the better reason.
pub fn broken(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Transport.because(format!("a stream broke: {cause}"))
}

/// A peer's words, made safe for a log line.
fn text(bytes: &[u8]) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    String::from_utf8_lossy(bytes).chars().take(REASON_CHARS).map(printable).collect()
}

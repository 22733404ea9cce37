//! Offers, pulls and their block tables.

use std::sync::Arc;
use std::time::Duration;

use kvferry::{Advance, Blocks, ErrorKind, PullStats};
use pyo3::prelude::*;

use crate::doorbell::{Doorbell, Watch};
use crate::maybe::Maybe;
use crate::{Detached, memory, raise};

pub fn tables(tables: &[Bound<'_, PyAny>]) -> PyResult<Blocks> {
    let table = |(index, table): (usize, &Bound<'_, PyAny>)| {
        let entries = table.try_iter()?.enumerate().map(|(at, entry)| {
            let entry = entry?;
            entry.extract::<Option<u32>>().map_err(|_| {
                let found = entry.extract::<i64>().map(|id| id.to_string());
                let found = found.unwrap_or_else(|_| format!("a {}", entry.get_type()));
                raise(ErrorKind::InvalidBlocks.because(format!(
                    "entry {at} of block table {index} is {found}; give a block id, or None for a hole"
                )))
            })
        });
        entries.collect::<PyResult<Vec<_>>>()
    };
    tables.iter().enumerate().map(table).collect::<PyResult<Vec<_>>>().map(Blocks::groups)
}

/// Waits for at most `timeout`, and gives `None` if that was too short. A poll keeps the GIL, since
/// an engine's loop could wait milliseconds to get it back.
pub fn within<T: Send>(
    py: Python<'_>,
    timeout: Duration,
    wait: impl Send + FnOnce(Option<Duration>) -> kvferry::Result<T>,
) -> PyResult<Option<T>> {
    let wait = || wait(Some(timeout));
    match if timeout.is_zero() { wait() } else { py.detach(wait) } {
        Err(error) if error.kind() == ErrorKind::WaitTimedOut => Ok(None),
        outcome => outcome.map(Some).map_err(raise),
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Offer(Detached<Arc<kvferry::Offer>>);

impl Offer {
    pub fn new(offer: kvferry::Offer) -> Self {
        Self(Arc::new(offer).into())
    }
}

#[pymethods]
impl Offer {
    fn ticket(&self) -> &str {
        self.0.ticket()
    }

    fn advance(
        &self,
        py: Python<'_>,
        tokens: Option<usize>,
        layers: Option<usize>,
        blocks: Option<Vec<Bound<'_, PyAny>>>,
        attachment: &[u8],
        after: (Option<usize>, Option<usize>),
    ) -> PyResult<()> {
        let (stream, event) = after;
        let step = Advance::default()
            .attachment(attachment)
            .maybe(tokens, Advance::tokens)
            .maybe(layers, Advance::layers)
            .maybe(blocks.as_deref().map(tables).transpose()?, Advance::blocks)
            .maybe(stream.map(memory::stream), Advance::stream)
            .maybe(event.map(memory::event), Advance::event);
        py.detach(|| self.0.advance(step)).map_err(raise)
    }

    fn renew(&self, py: Python<'_>, lease: Duration) -> PyResult<()> {
        py.detach(|| self.0.renew(lease)).map_err(raise)
    }

    fn revoke(&self, py: Python<'_>) {
        py.detach(|| self.0.revoke());
    }

    fn ended(&self) -> Option<String> {
        self.0.ended().map(|end| end.to_string())
    }

    fn wait(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<String>> {
        Ok(within(py, timeout, |timeout| self.0.wait_blocking(timeout))?.map(|end| end.to_string()))
    }

    fn watch(&self, doorbell: &Doorbell, token: u64) -> Watch {
        let offer = Arc::clone(&self.0);
        doorbell.watch(token, async move { drop(offer.wait(None).await) })
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Pull(Detached<Arc<kvferry::Pull>>);

impl Pull {
    pub fn new(pull: kvferry::Pull) -> Self {
        Self(Arc::new(pull).into())
    }
}

/// The fields of `kvferry.PullStats`, in order.
type Stats = (u64, usize, usize, usize, f64, String, String, Vec<u8>);

#[pymethods]
impl Pull {
    fn wait(
        &self,
        py: Python<'_>,
        layers: Option<usize>,
        timeout: Duration,
    ) -> PyResult<Option<Stats>> {
        let stats = within(py, timeout, |timeout| match layers {
            Some(layers) => self.0.wait_layers_blocking(layers, timeout),
            None => self.0.wait_blocking(timeout),
        })?;
        Ok(stats.map(|stats| {
            let PullStats { bytes, tokens, layers, sources, elapsed, attachment, .. } = stats;
            let (path, transport) = (stats.path.to_string(), stats.transport.to_string());
            (bytes, tokens, layers, sources, elapsed.as_secs_f64(), path, transport, attachment)
        }))
    }

    fn done(&self) -> bool {
        self.0.ended().is_some()
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }

    fn watch(&self, layers: Option<usize>, doorbell: &Doorbell, token: u64) -> Watch {
        let pull = Arc::clone(&self.0);
        doorbell.watch(token, async move {
            drop(match layers {
                Some(layers) => pull.wait_layers(layers, None).await,
                None => pull.wait(None).await,
            });
        })
    }
}

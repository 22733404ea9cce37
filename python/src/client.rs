//! Clients and pools.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvferry::WaitingPull;
use pyo3::prelude::*;

use crate::doorbell::{Doorbell, Watch};
use crate::keys::AnyKey;
use crate::memory::Plane;
use crate::options::{OfferFields, PoolFields, PullFields};
use crate::transfer::{Offer, Pull, tables, within};
use crate::{Detached, raise};

#[pyfunction]
pub fn default_socket_path() -> PathBuf {
    kvferry::default_socket_path()
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Client(Detached<kvferry::Client>);

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>, socket: PathBuf, wait: Duration) -> PyResult<Self> {
        let client = py.detach(|| kvferry::Client::connect_within_blocking(socket, wait));
        Ok(Self(client.map_err(raise)?.into()))
    }

    fn register(
        &self,
        py: Python<'_>,
        layers: Vec<Vec<PyRef<'_, Plane>>>,
        fields: PoolFields,
    ) -> PyResult<Pool> {
        let layers: Vec<Vec<_>> = layers
            .iter()
            .map(|layer| layer.iter().map(|plane| plane.0.clone()).collect())
            .collect();
        let options = fields.options()?;
        let pool = py.detach(|| self.0.register_blocking(layers, options));
        Ok(Pool(Arc::new(pool.map_err(raise)?).into()))
    }

    fn available(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.available())
    }

    fn decline(&self, py: Python<'_>, tickets: Vec<String>, reader: Option<&str>) -> PyResult<()> {
        let declined = py.detach(|| match reader {
            Some(reader) => self.0.decline_as(reader, tickets),
            None => self.0.decline(tickets),
        });
        declined.map_err(raise)
    }

    fn renew(&self, py: Python<'_>, tickets: Vec<String>, lease: Duration) -> PyResult<()> {
        py.detach(|| self.0.renew(tickets, lease)).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Pool(Detached<Arc<kvferry::Pool>>);

/// The fields of `kvferry.WaitingPull`, in order.
type Waiting = (usize, Option<usize>, Option<String>, Option<String>);

#[pymethods]
impl Pool {
    fn address(&self, py: Python<'_>) -> PyResult<String> {
        Ok(py.detach(|| self.0.address()).map_err(raise)?.to_string())
    }

    fn offer(
        &self,
        py: Python<'_>,
        blocks: Vec<Bound<'_, PyAny>>,
        tokens: usize,
        fields: OfferFields,
    ) -> PyResult<Offer> {
        let (blocks, options) = (tables(&blocks)?, fields.options()?);
        py.detach(|| self.0.offer(blocks, tokens, options)).map(Offer::new).map_err(raise)
    }

    fn pull(
        &self,
        py: Python<'_>,
        tickets: Vec<String>,
        blocks: Vec<Bound<'_, PyAny>>,
        fields: PullFields,
    ) -> PyResult<Pull> {
        let (blocks, options) = (tables(&blocks)?, fields.options());
        py.detach(|| self.0.pull(tickets, blocks, options)).map(Pull::new).map_err(raise)
    }

    /// `None` if no pull has come within `timeout`.
    fn waiting(
        &self,
        py: Python<'_>,
        key: AnyKey,
        timeout: Duration,
    ) -> PyResult<Option<Vec<Waiting>>> {
        let key = key.key()?;
        let pulls = match timeout.is_zero() {
            true => Some(py.detach(|| self.0.waiting(&key)).map_err(raise)?),
            false => within(py, timeout, |wait| self.0.wait_for_pull_blocking(&key, wait))?,
        };
        let fields = |it: WaitingPull| (it.skip_tokens, it.tokens, it.reader, it.request_id);
        Ok(pulls.filter(|all| !all.is_empty()).map(|all| all.into_iter().map(fields).collect()))
    }

    fn watch(&self, key: AnyKey, doorbell: &Doorbell, token: u64) -> PyResult<Watch> {
        let (pool, key) = (Arc::clone(&self.0), key.key()?);
        Ok(doorbell.watch(token, async move { drop(pool.wait_for_pull(&key, None).await) }))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

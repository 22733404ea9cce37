//! Clients and pools.

use std::path::PathBuf;
use std::time::Duration;

use kvferry::{Group, Key, OfferOptions, PoolOptions, PullOptions};
use pyo3::prelude::*;

use crate::maybe::Maybe;
use crate::memory::{self, Plane};
use crate::transfer::{Offer, Pull, tables};
use crate::{Detached, raise};

#[pyfunction]
pub fn default_socket_path() -> PathBuf {
    kvferry::default_socket_path()
}

#[pyfunction]
pub fn ticket(address: &str, key: &[u8]) -> PyResult<String> {
    Ok(kvferry::ticket(&address.parse().map_err(raise)?, &Key::new(key)))
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Client(Detached<kvferry::Client>);

/// Layers, KV heads, window and opaque tag.
type GroupFields = (Vec<usize>, Option<u32>, Option<u32>, Option<String>);

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>, socket: PathBuf) -> PyResult<Self> {
        let client = py.detach(|| kvferry::Client::connect_blocking(socket));
        Ok(Self(client.map_err(raise)?.into()))
    }

    #[expect(clippy::too_many_arguments, reason = "they are the Python method's")]
    fn register(
        &self,
        py: Python<'_>,
        layers: Vec<Vec<PyRef<'_, Plane>>>,
        kv_heads: Option<u32>,
        tp_rank: u32,
        tp_size: u32,
        first_layer: u32,
        total_layers: Option<u32>,
        groups: Option<Vec<GroupFields>>,
        direct: bool,
    ) -> PyResult<Pool> {
        let layers: Vec<Vec<_>> = layers
            .iter()
            .map(|layer| layer.iter().map(|plane| plane.0.clone()).collect())
            .collect();
        let group = |(layers, kv_heads, window, opaque): GroupFields| {
            Group::new(layers)
                .maybe(kv_heads, Group::kv_heads)
                .maybe(window, Group::window)
                .maybe(opaque, Group::opaque)
        };
        let options = PoolOptions::default()
            .tp_rank(tp_rank)
            .tp_size(tp_size)
            .first_layer(first_layer)
            .direct(direct)
            .maybe(kv_heads, PoolOptions::kv_heads)
            .maybe(total_layers, PoolOptions::total_layers)
            .maybe(groups.map(|groups| groups.into_iter().map(group)), PoolOptions::groups);
        let pool = py.detach(|| self.0.register_blocking(layers, options));
        Ok(Pool(pool.map_err(raise)?.into()))
    }

    fn decline(&self, py: Python<'_>, tickets: Vec<String>) -> PyResult<()> {
        py.detach(|| self.0.decline(tickets)).map_err(raise)
    }

    fn renew(&self, py: Python<'_>, tickets: Vec<String>, lease: Duration) -> PyResult<()> {
        py.detach(|| self.0.renew(tickets, lease)).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Pool(Detached<kvferry::Pool>);

#[pymethods]
impl Pool {
    fn address(&self, py: Python<'_>) -> PyResult<String> {
        Ok(py.detach(|| self.0.address()).map_err(raise)?.to_string())
    }

    #[expect(clippy::too_many_arguments, reason = "they are the Python method's")]
    fn offer(
        &self,
        py: Python<'_>,
        blocks: Vec<Bound<'_, PyAny>>,
        tokens: usize,
        fingerprint: &[u8],
        lease: Duration,
        max_lease: Option<Duration>,
        ready: bool,
        key: Option<&[u8]>,
        stream: Option<usize>,
        event: Option<usize>,
    ) -> PyResult<Offer> {
        let blocks = tables(&blocks)?;
        let options = OfferOptions::default()
            .fingerprint(fingerprint)
            .lease(lease)
            .ready(ready)
            .maybe(max_lease, OfferOptions::max_lease)
            .maybe(key.map(Key::new), OfferOptions::key)
            .maybe(stream.map(memory::stream), OfferOptions::stream)
            .maybe(event.map(memory::event), OfferOptions::event);
        py.detach(|| self.0.offer(blocks, tokens, options)).map(Offer::new).map_err(raise)
    }

    #[expect(clippy::too_many_arguments, reason = "they are the Python method's")]
    fn pull(
        &self,
        py: Python<'_>,
        tickets: Vec<String>,
        blocks: Vec<Bound<'_, PyAny>>,
        tokens: Option<usize>,
        fingerprint: &[u8],
        skip_tokens: usize,
        timeout: Duration,
        priority: i8,
        stream: Option<usize>,
        event: Option<usize>,
    ) -> PyResult<Pull> {
        let blocks = tables(&blocks)?;
        let options = PullOptions::default()
            .fingerprint(fingerprint)
            .skip_tokens(skip_tokens)
            .timeout(timeout)
            .priority(priority)
            .maybe(tokens, PullOptions::tokens)
            .maybe(stream.map(memory::stream), PullOptions::stream)
            .maybe(event.map(memory::event), PullOptions::event);
        py.detach(|| self.0.pull(tickets, blocks, options)).map(Pull::new).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

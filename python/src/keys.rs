//! Keys and tickets.

use kvferry::Key;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::raise;

#[derive(FromPyObject)]
pub enum AnyKey {
    /// A secret and a request's id.
    Derived(PyBackedBytes, PyBackedBytes),
    Plain(PyBackedBytes),
}

impl AnyKey {
    pub fn key(&self) -> PyResult<Key> {
        match self {
            Self::Derived(secret, id) => Key::derive(secret, id).map_err(raise),
            Self::Plain(secret) => Ok(Key::new(secret)),
        }
    }
}

#[pyfunction]
pub fn check_key(key: AnyKey) -> PyResult<()> {
    key.key().map(drop)
}

#[pyfunction]
pub fn ticket(address: &str, key: AnyKey, first_token: usize) -> PyResult<String> {
    Ok(kvferry::ticket_from(&address.parse().map_err(raise)?, &key.key()?, first_token))
}

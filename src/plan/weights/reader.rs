//! Reads the fields that only the weights need. Nothing here fails: a gap becomes a doubt.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::plan::config::Config;
use kvferry_core::error::Result;

/// Far above any model, and low enough that a product of four stays well inside a `u128`.
pub(super) const MAX_SIZE: u128 = 1 << 24;

pub(super) struct Reader<'a> {
    pub config: &'a Config,
    doubts: RefCell<BTreeSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, doubts: RefCell::default() }
    }

    /// A size that every model of the family has. Failing that, its default, and then nothing.
    pub fn size(&self, field: &str) -> u128 {
        let least = if field.ends_with("_size") { 1 } else { 0 };
        let size = self.or_doubt(self.config.required(field, least..=MAX_SIZE));
        size.or(self.config.default(field)).unwrap_or(0)
    }

    pub fn optional(&self, field: &str) -> Option<u128> {
        let size = self.or_doubt(self.config.optional(field, 0..=MAX_SIZE));
        size.unwrap_or(self.config.default(field))
    }

    /// The field that gives one layer's value, where a config may list one for each layer.
    pub fn in_layer(&self, field: &str, layer: usize) -> String {
        self.config.spelling_of_list(field).map_or(field.into(), |list| format!("{list}.{layer}"))
    }

    pub fn flag(&self, field: &str) -> bool {
        self.or_doubt(self.config.flag(field)).unwrap_or(false)
    }

    pub fn or_doubt<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.doubt(error.to_string())).ok()
    }

    /// Records why the count is an estimate.
    pub fn doubt(&self, why: impl Into<String>) {
        self.doubts.borrow_mut().insert(why.into());
    }

    pub fn into_doubts(self) -> BTreeSet<String> {
        self.doubts.into_inner()
    }
}

//! Counts of what happened, by name.

use std::collections::BTreeMap;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Tally(Mutex<BTreeMap<String, u64>>);

impl Tally {
    pub fn add(&self, name: impl Into<String>) {
        self.add_many(name, 1);
    }

    pub fn add_many(&self, name: impl Into<String>, count: u64) {
        *self.0.lock().entry(name.into()).or_default() += count;
    }

    pub fn count(&self, name: &str) -> u64 {
        self.0.lock().get(name).copied().unwrap_or(0)
    }

    pub fn total(&self, prefix: &str) -> u64 {
        self.0
            .lock()
            .iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .map(|(_, count)| count)
            .sum()
    }

    pub fn print(&self) {
        for (name, count) in &*self.0.lock() {
            println!("{count:>14}  {name}");
        }
        println!("{:>14}  faults in all", self.total("fault"));
    }
}

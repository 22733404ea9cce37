//! The threads on which waits run, so that later commands go on.

use std::sync::{Arc, OnceLock, mpsc};

use parking_lot::Mutex;

type Wait = Box<dyn FnOnce() + Send>;

static KEPT: OnceLock<mpsc::Sender<Wait>> = OnceLock::new();

/// From now on every wait runs on one of this many threads, and none needs a new one.
pub fn keep(threads: usize) {
    let (waits, queue) = mpsc::channel::<Wait>();
    let queue = Arc::new(Mutex::new(queue));
    for queue in std::iter::repeat_n(queue, threads) {
        let next = move || queue.lock().recv().ok();
        std::thread::spawn(move || std::iter::from_fn(next).for_each(|wait| wait()));
    }
    KEPT.set(waits).expect("threads are kept once");
}

pub fn run(wait: impl FnOnce() + Send + 'static) {
    match KEPT.get() {
        Some(waits) => waits.send(Box::new(wait)).expect("the threads run for good"),
        None => drop(std::thread::spawn(wait)),
    }
}

//! The thread that runs a stream's work, and the ways to wait for it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, mpsc};

use crate::code::{Code, Result, require};

/// A context's sticky error: once it has one, it runs no more work and every call reports it.
#[derive(Clone, Default)]
pub struct Health(Arc<AtomicU32>);

impl Health {
    pub fn check(&self) -> Result {
        let code = Code(self.0.load(Ordering::Acquire));
        require(code == Code::SUCCESS, code)
    }

    /// Fails the context, and says why. Only the first failure counts.
    pub fn fail(&self, code: Code, why: &str) {
        if self.0.compare_exchange(0, code.0, Ordering::AcqRel, Ordering::Acquire).is_ok() {
            crate::report(format!("a context has failed with error {}: {why}", code.0));
        }
    }
}

/// A piece of a stream's work. It runs in a failed context too, and checks the health itself.
pub type Job = Box<dyn FnOnce(&Health) + Send>;

#[derive(Default)]
struct Progress {
    done: Mutex<u64>,
    changed: Condvar,
}

/// A point in a stream's work.
#[derive(Clone)]
pub struct Mark {
    progress: Arc<Progress>,
    jobs: u64,
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        *self.progress.done.lock().unwrap() >= self.jobs
    }

    fn wait(&self) {
        let done = self.progress.done.lock().unwrap();
        drop(self.progress.changed.wait_while(done, |done| *done < self.jobs));
    }
}

/// Work that a call waits for once it has unlocked the driver.
#[must_use]
pub struct Wait {
    pub marks: Vec<Mark>,
    pub health: Health,
}

impl Wait {
    pub fn finish(self) -> Result {
        self.marks.iter().for_each(Mark::wait);
        self.health.check()
    }

    pub fn poll(self) -> Result {
        let reached = self.marks.iter().all(Mark::is_reached);
        self.health.check()?;
        require(reached, Code::NOT_READY)
    }
}

/// Runs jobs in order. The thread starts with the first job, and ends after the last one once the
/// queue is dropped.
#[derive(Default)]
pub struct Queue {
    jobs: Option<mpsc::Sender<(Vec<Mark>, Job)>>,
    queued: u64,
    progress: Arc<Progress>,
}

impl Queue {
    /// Queues a job that also waits for `after`.
    pub fn push(&mut self, health: &Health, after: Vec<Mark>, job: Job) {
        let jobs = self.jobs.get_or_insert_with(|| start(self.progress.clone(), health.clone()));
        jobs.send((after, job)).expect("the stream's thread outlives its queue");
        self.queued += 1;
    }

    /// The end of the work that is queued now.
    pub fn mark(&self) -> Mark {
        Mark { progress: self.progress.clone(), jobs: self.queued }
    }
}

fn start(progress: Arc<Progress>, health: Health) -> mpsc::Sender<(Vec<Mark>, Job)> {
    let (sender, jobs) = mpsc::channel::<(Vec<Mark>, Job)>();
    let run = move || {
        super::thread::RUNS_A_STREAM.set(true);
        for (after, job) in jobs {
            after.iter().for_each(Mark::wait);
            // A panic is a defect of the emulator, and would leave every waiter hanging.
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job(&health))).is_err() {
                crate::fatal("a stream's thread panicked");
            }
            *progress.done.lock().unwrap() += 1;
            progress.changed.notify_all();
        }
    };
    if let Err(error) = std::thread::Builder::new().name("emulated-stream".into()).spawn(run) {
        crate::fatal(format!("cannot start a stream's thread: {error}"));
    }
    sender
}

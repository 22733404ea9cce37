//! What the driver keeps for each thread.
//!
//! None of it has a destructor, because UCX calls the driver from exit handlers, after the main
//! thread's destructors have run.

use std::cell::{Cell, RefCell};

use super::{Handle, Mode};

const MAX_DEPTH: usize = 64;

struct Stack {
    contexts: [Handle; MAX_DEPTH],
    depth: usize,
}

thread_local! {
    static STACK: RefCell<Stack> = const { RefCell::new(Stack { contexts: [0; _], depth: 0 }) };
    pub static CAPTURE_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
    /// Set on a stream's own thread, where the application's callbacks must not call the driver.
    pub static RUNS_A_STREAM: Cell<bool> = const { Cell::new(false) };
}

/// A number that no other live thread has.
pub fn id() -> usize {
    STACK.with(|stack| stack.as_ptr() as usize)
}

pub fn current() -> Option<Handle> {
    STACK.with_borrow(|stack| stack.contexts[..stack.depth].last().copied())
}

pub fn push(context: Handle) {
    STACK.with_borrow_mut(|stack| {
        if stack.depth == MAX_DEPTH {
            crate::fatal(format!("a thread pushed {MAX_DEPTH} contexts without popping them"));
        }
        stack.contexts[stack.depth] = context;
        stack.depth += 1;
    });
}

pub fn pop() -> Option<Handle> {
    let top = current()?;
    STACK.with_borrow_mut(|stack| stack.depth -= 1);
    Some(top)
}

//! The fuzz targets as ordinary tests: inputs that once failed, and a quick seeded share of new ones.

#[path = "../fuzz/src/lib.rs"]
mod targets;

use std::path::Path;

/// Runs a target on its folder in `fuzz/regressions`, if it has one, and on drawn inputs.
fn replay(name: &str, target: fn(&[u8])) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/regressions").join(name);
    for file in folder.read_dir().into_iter().flatten() {
        let path = file.unwrap().path();
        println!("{}", path.display());
        target(&std::fs::read(path).unwrap());
    }
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..20_000 {
        // Small bytes are counts and choices that fit, and so get furthest.
        let most = [2, 7, 15, 255][rng.usize(..4)];
        target(&(0..rng.usize(..80)).map(|_| rng.u8(..=most)).collect::<Vec<_>>());
    }
}

#[test]
fn no_ticket_panics_a_worker() {
    replay("ticket", targets::ticket);
}

#[test]
fn a_pool_that_is_accepted_has_no_byte_written_twice() {
    replay("pool", targets::pool);
}

#[test]
fn nothing_that_an_agent_says_panics_a_worker_or_writes_outside_a_pull() {
    replay("local", targets::local);
}

#[test]
fn nothing_that_another_worker_says_panics_a_worker_or_writes_outside_a_pull() {
    replay("leg", targets::leg);
}

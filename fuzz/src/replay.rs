//! Runs a target as an ordinary test.

use std::path::Path;

pub fn replay(name: &str, target: fn(&[u8])) {
    replay_with(20_000, name, target);
}

/// Runs a target on its folder in `fuzz/regressions`, if it has one, and on so many drawn inputs.
pub fn replay_with(draws: usize, name: &str, target: fn(&[u8])) {
    let mut folders =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|root| root.join("fuzz"));
    let folder = folders.find(|fuzz| fuzz.is_dir()).unwrap().join("regressions").join(name);
    for file in folder.read_dir().into_iter().flatten() {
        let path = file.unwrap().path();
        println!("{}", path.display());
        target(&std::fs::read(path).unwrap());
    }
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..draws {
        // Small bytes are counts and choices that fit, and so get furthest.
        let most = [2, 7, 15, 255][rng.usize(..4)];
        target(&(0..rng.usize(..80)).map(|_| rng.u8(..=most)).collect::<Vec<_>>());
    }
}

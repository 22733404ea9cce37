//! The old release's examples, unchanged, with today's library and Python package.

use kvferry_integration::quote;
use serde_json::Value;

use crate::release::Release::New;
use crate::release::{BOTH, Cluster, carrier, from_script, old_file, word};

over_each_transport!(the_old_numpy_example_runs_with_the_new_package);

#[test]
#[ignore = "needs the old release: run scripts/test-compat"]
fn the_old_rust_example_compiles_and_runs_with_the_new_library() {
    let cluster = Cluster::new("quic");
    let node = cluster.node(New);
    let (built, example) = (word(New.programs()), format!("{}/transfer", node.new_dir()));
    node.run(&format!(
        "rustc --edition 2024 --extern kvferry={built}/libkvferry.rlib -L dependency={built}/deps \
         -o {example} {}",
        old_file("examples/transfer.rs")
    ));
    for release in BOTH {
        let agent = cluster.agent(release);
        let said = node.run(&format!("KVFERRY_SOCKET={} {example}", quote(&agent.command.socket)));
        assert!(said.contains("20 tokens, 81920 bytes") && said.contains("was released"), "{said}");
    }
}

/// The words that run an old example with the checkout's package.
fn python(interpreter: &str, example: &str) -> String {
    let package = quote(concat!(env!("CARGO_MANIFEST_DIR"), "/../python"));
    let example = old_file(&format!("examples/python/{example}"));
    format!("PYTHONPATH={package} timeout 600 {} {example}", word(from_script(interpreter)))
}

fn the_old_numpy_example_runs_with_the_new_package(transport: &'static str) {
    let (cluster, example) = (Cluster::new(transport), python("KVFERRY_PYTHON", "transfer.py"));
    for agents in BOTH {
        // It starts two agents of its own, with the first `kvferry` on the path.
        let path = word(agents.programs());
        let said = cluster.node(New).run(&format!("PATH={path}:$PATH {example} {transport}"));
        let transport = carrier(transport, &[agents]);
        let expected = format!("arrived intact over {transport}; the offer was released");
        assert!(said.contains(&expected), "with {agents:?} agents: {said}");
    }
}

#[test]
#[ignore = "needs the old release and PyTorch: run scripts/test-compat"]
fn the_old_torch_example_answers_with_the_new_package() {
    let cluster = Cluster::new("quic");
    let agents = [New; 2].map(|release| cluster.agent(release));
    let (example, model) =
        (python("KVFERRY_TORCH_PYTHON", "workers.py"), word(from_script("KVFERRY_MODEL_DIR")));
    let [prefill, decode] = agents.each_ref().map(|agent| {
        format!("{example} --model {model} --socket {}", quote(&agent.command.socket))
    });
    let pipeline =
        format!("echo 'What is the capital of France?' | {prefill} prefill | {decode} decode");
    let answer: Value = serde_json::from_str(&cluster.node(New).run(&pipeline)).unwrap();
    assert!(answer["text"].as_str().unwrap().contains("Paris"), "{answer}");
    assert!(answer["pulled_tokens"].as_u64().unwrap() > 30, "{answer}");
}

//! One conversation that moves among three workers, beside the same in one process.

use std::io::Write;

use kvferry_integration::{Agent, Identity, Node, Process, quote};
use serde_json::{Value, json};

use crate::runs::{ENGINE, number, read_lines, start, take_turn};

/// Which worker does each step, what the user says before it, and how many tokens it may generate.
const STEPS: [(usize, Option<&str>, usize); 5] = [
    (0, Some("My ferry is called Marlow. What is the capital of France?"), 1),
    (1, None, 3),
    // The request moves in mid-answer.
    (2, None, 12),
    (0, Some("What is my ferry called?"), 1),
    (1, None, 10),
];

/// Each step's reply. A step whose worker is missing goes to the only one.
fn converse(workers: &[Process]) -> Vec<Value> {
    let pipes = workers.iter().map(Process::take_pipes);
    let mut pipes: Vec<_> = pipes.map(|(input, output)| (input, read_lines(output))).collect();
    let mut conversation = json!({"tokens": [], "offers": []});
    let replies = STEPS.map(|(worker, say, generate)| {
        let (input, replies) = &mut pipes[worker % workers.len()];
        let step = json!({"conversation": conversation, "say": say, "generate": generate});
        writeln!(input, "{step}").unwrap();
        let reply = replies.next().expect("the worker has failed");
        conversation = reply["conversation"].clone();
        reply
    });
    drop(pipes);
    workers.iter().for_each(|worker| assert!(worker.wait_for_exit().success()));
    replies.into()
}

#[test]
fn a_request_moved_in_mid_answer_and_its_next_turn_give_the_tokens_of_one_process() {
    let (_turn, node, identity) = (take_turn(), Node::loopback(), Identity::create());
    let reference = converse(&[start(&node, "alone", &format!("converse {ENGINE}"))]);
    let agents = [(); 3].map(|()| Agent::start(&node, &identity, "tls"));
    let layouts = ["--block-size 16", "--block-size 5 --layout token-major", "--block-size 64"];
    let workers = agents.iter().zip(layouts).map(|(agent, layout)| {
        let socket = quote(&agent.command.socket);
        start(&node, "converse", &format!("converse --socket {socket} {ENGINE} {layout}"))
    });
    let moved = converse(&workers.collect::<Vec<_>>());

    let (mut held, mut computed) = ([0; 3], 0);
    for (((worker, ..), moved), reference) in STEPS.into_iter().zip(&moved).zip(&reference) {
        let tokens = &moved["conversation"]["tokens"];
        assert_eq!(tokens, &reference["conversation"]["tokens"]);
        assert_eq!(moved["kv_sha256"], reference["kv_sha256"]);
        // The one process holds every earlier token, and so computes the least that any worker can.
        assert_eq!(moved["prefilled_tokens"], reference["prefilled_tokens"]);
        assert_eq!(number(&moved["pulled_tokens"]), computed - held[worker]);
        computed = tokens.as_array().unwrap().len() as u64 - 1;
        held[worker] = computed;
    }
    let text =
        |steps: &[Value]| steps.iter().map(|it| it["text"].as_str().unwrap()).collect::<String>();
    // The worker that took the request over knows the name only from the cache.
    assert!(text(&moved[2..3]).contains("Marlow"), "{moved:?}");
    assert!(text(&moved[3..]).contains("ferry"), "{moved:?}");
    assert!(number(&moved[3]["pulled_tokens"]) > 3 && number(&moved[3]["prefilled_tokens"]) < 25);
}

//! Runs the model as two workers on two agents, and as one process.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use kvferry_integration::{Agent, Identity, Node, Process, quote};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_kvferry-model");

/// Chunks of 100 tokens end inside blocks of every size. All runs share them, because floating-point
/// sums are equal to the last bit only between forward passes of one shape.
pub const ENGINE: &str = "--chunk 100 --context 1280";
const ANSWER: &str = "--max-tokens 12";

#[derive(Clone, Copy)]
pub enum Prompt {
    Capital,
    Story,
    /// Three chunks, with the answer in the first.
    Medium,
    /// Over 1,000 tokens, with the answer in the first 50.
    Long,
}

impl Prompt {
    const ALL: [Self; 4] = [Self::Capital, Self::Story, Self::Medium, Self::Long];

    fn text(self) -> String {
        let logbook = |crossings: u32| {
            let entries = (1..=crossings)
                .map(|n| format!("Crossing {n} carried {} cars. ", n * 37 % 90 + 10));
            let entries: String = entries.collect();
            format!(
                "The captain of the ferry is called Marlow. {entries}What is the captain called?"
            )
        };
        match self {
            Self::Capital => "What is the capital of France?".into(),
            Self::Story => "Tell a story about a café in Zürich.".into(),
            Self::Medium => logbook(20),
            Self::Long => logbook(100),
        }
    }

    /// The answer of a one-process run. One run serves all tests.
    pub fn reference(self) -> &'static Value {
        static ANSWERS: LazyLock<Vec<Value>> = LazyLock::new(|| {
            let args = format!("single {ENGINE} {ANSWER} {}", quoted(&Prompt::ALL));
            let single = start(&Node::loopback(), "single", &args);
            let answers = read_lines(single.take_pipes().1).collect();
            assert!(single.wait_for_exit().success());
            answers
        });
        &ANSWERS[self as usize]
    }
}

pub fn model_dir() -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let named = env::var_os("KVFERRY_MODEL_DIR");
    let dir = root.join(named.unwrap_or(".cache/models/SmolLM2-135M-Instruct".into()));
    assert!(
        dir.join("model.safetensors").is_file(),
        "{} does not hold SmolLM2-135M-Instruct: run scripts/test, or set KVFERRY_MODEL_DIR",
        dir.display()
    );
    dir
}

/// A worker takes most of a gigabyte and every core, so tests gain nothing from running at once.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A prefill and a decode worker, each with an agent of its own. The test is their router.
pub struct Workers {
    pub prefill: Process,
    pub decode: Process,
    agents: [Agent; 2],
    _turn: MutexGuard<'static, ()>,
}

impl Workers {
    pub fn start(prompts: &[Prompt], prefill_args: &str, decode_args: &str) -> Self {
        let turn = take_turn();
        let (node, identity) = (Node::loopback(), Identity::create());
        let agents = [(); 2].map(|()| Agent::start(&node, &identity, "tcp"));
        let [source, sink] = agents.each_ref().map(|agent| quote(&agent.command.socket));
        let args = format!("decode --socket {sink} {ENGINE} {ANSWER} {decode_args}");
        let decode = start(&node, "decode", &args);
        // Decode is to be waiting when the ticket comes, or a streamed offer would be complete by then.
        agents[1].wait_status("decode registering its pool", |status| status.ring_bytes > 0);
        let args = format!("prefill --socket {source} {ENGINE} {prefill_args} {}", quoted(prompts));
        Self { prefill: start(&node, "prefill", &args), decode, agents, _turn: turn }
    }

    /// Passes each of prefill's lines through `edit` to decode, and returns decode's answers.
    pub fn route(&self, edit: impl Fn(&mut Value)) -> Vec<Value> {
        let (mut to_decode, from_decode) = self.decode.take_pipes();
        for mut message in read_lines(self.prefill.take_pipes().1) {
            edit(&mut message);
            if writeln!(to_decode, "{message}").is_err() {
                break;
            }
        }
        drop(to_decode);
        read_lines(from_decode).collect()
    }
}

/// Decode's answers, from a run in which both workers succeed and the agents end up holding nothing.
pub fn split(prompts: &[Prompt], prefill_args: &str, decode_args: &str) -> Vec<Value> {
    split_through("host", prompts, prefill_args, decode_args)
}

/// As [`split`], where both agents must say that this kind of `ring` carried every byte.
pub fn split_through(
    ring: &str,
    prompts: &[Prompt],
    prefill_args: &str,
    decode_args: &str,
) -> Vec<Value> {
    let workers = Workers::start(prompts, prefill_args, decode_args);
    let answers = workers.route(|_| ());
    assert!(workers.prefill.wait_for_exit().success() && workers.decode.wait_for_exit().success());
    assert_eq!(answers.len(), prompts.len());

    let moved: u64 = answers.iter().map(|answer| number(&answer["moved"]["bytes"])).sum();
    let [source, sink] = workers.agents.each_ref().map(Agent::wait_idle);
    assert_eq!((source.bytes_sent, sink.bytes_received), (moved, moved));
    for status in [source, sink] {
        assert_eq!(status.rest["moved_through"][ring], moved, "{status:?}");
    }
    answers
}

/// The demo's own comparison of an answer with that of one process.
pub fn compare(prompt: Prompt, answer: &Value) -> Output {
    run_on_files("compare", answer, prompt.reference())
}

/// Runs a subcommand that reads two files of JSON.
pub fn run_on_files(subcommand: &str, first: &Value, second: &Value) -> Output {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("first"), first.to_string()).unwrap();
    fs::write(dir.path().join("second"), second.to_string()).unwrap();
    Command::new(BINARY).args([subcommand, "first", "second"]).current_dir(&dir).output().unwrap()
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

pub fn start(node: &Node, name: &str, args: &str) -> Process {
    let model = quote(model_dir().to_string_lossy());
    Process::start(node, name, &format!("{} {args} --model {model}", quote(BINARY)))
}

fn quoted(prompts: &[Prompt]) -> String {
    prompts.iter().map(|prompt| quote(prompt.text())).collect::<Vec<_>>().join(" ")
}

pub fn read_lines(output: impl io::Read) -> impl Iterator<Item = Value> {
    BufReader::new(output).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

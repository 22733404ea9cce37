//! Running programs at a site: here, inside a namespace, or on another host.

use std::process::Command;

use anyhow::Result;

use crate::process::{Process, output_of};

/// The hidden subcommand that the benchmark's own processes run.
const CHILD: &str = "bench-child";

/// How to run a program at a site.
#[derive(Clone)]
pub enum Door {
    /// On this machine, behind these words.
    Prefix(Vec<String>),
    Ssh {
        login: String,
        dir: String,
    },
}

impl Door {
    pub fn command(&self, words: &[String]) -> Command {
        let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
        let words = match self {
            Self::Prefix(prefix) => [prefix, words].concat(),
            Self::Ssh { login, dir } => {
                let words: Vec<_> = words.iter().map(quote).collect();
                let line = format!("cd {} && exec {}", quote(dir), words.join(" "));
                strings(["ssh", "-T", "-o", "BatchMode=yes", "--", login, &line])
            }
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// Starts one of the benchmark's own processes, with further `NAME=value` variables.
    pub fn child(&self, name: &str, role: &str, variables: &[String]) -> Result<Process> {
        let (binary, inherited) = match self {
            Self::Prefix(_) => (std::env::current_exe()?.display().to_string(), Vec::new()),
            Self::Ssh { .. } => ("./kvferry".into(), settings_in_environment()),
        };
        // `env` would take a path with `=` in it for a variable.
        let run = strings(["sh", "-c", r#"exec "$@""#, "sh", &binary, CHILD, role]);
        Process::spawn(
            name,
            self.command(&[&strings(["env"]), &inherited, variables, &run].concat()),
        )
    }

    /// Runs a command whose words have no spaces in them, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        output_of(&mut self.command(&words))
    }
}

/// What a local child would inherit, for one on another host.
fn settings_in_environment() -> Vec<String> {
    let all =
        std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let ours = |pair: &String| pair.starts_with("KVFERRY_") || pair.starts_with("UCX_");
    all.filter(ours).filter(|pair| !pair.starts_with("KVFERRY_NIXL_DIR=")).collect()
}

pub fn strings<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

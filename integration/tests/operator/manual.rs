//! The README and the pages under docs/, held against the real command.

use std::path::PathBuf;

use kvferry_integration::{AgentCommand, Identity, Network, Process, Program, quote};

use crate::{assert_mentions, read, repository};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let paths = paths.chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(repository));
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The commands in each shell block.
fn blocks(page: &str) -> Vec<Vec<String>> {
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|block| {
        let (language, body) = block.split_once('\n')?;
        let prompt = match language {
            "sh" | "bash" => "",
            "console" => "$ ",
            _ => return None,
        };
        let body = body.replace("\\\n", " ");
        Some(body.lines().filter_map(|line| Some(line.strip_prefix(prompt)?.into())).collect())
    });
    blocks.collect()
}

fn section<'a>(page: &'a str, heading: &str) -> &'a str {
    page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading)
}

#[test]
fn the_readme_takes_two_nodes_from_nothing_to_a_verified_transfer_in_five_commands_each() {
    let (readme, network) = (read("README.md"), Network::create());
    let nodes = [(); 2].map(|()| network.add_node());
    let homes = nodes.each_ref().map(|node| node.new_dir());
    let (installing, commands) =
        (blocks(section(&readme, "Install")), blocks(section(&readme, "Two nodes")));
    assert_eq!(commands.len(), nodes.len());

    // The built command stands in for the installed one, and a copy between the homes for sshd.
    let bin = nodes[0].new_dir();
    let scp = format!("#!/bin/sh\n[ \"$3\" = 10.0.0.2: ] && cp \"$1\" \"$2\" {}\n", homes[1]);
    nodes[0].write(&format!("{bin}/scp"), scp.as_bytes());
    nodes[0]
        .run(&format!("chmod +x {bin}/scp; ln -s {} {bin}", nodes[0].program(Program::Kvferry)));

    let (mut running, mut last) = (Vec::new(), String::new());
    for (number, ((node, home), commands)) in (1..).zip(nodes.iter().zip(&homes).zip(&commands)) {
        assert!(installing[0].len() + commands.len() <= 5, "{commands:?}");
        node.run(&format!("ip address add 10.0.0.{number}/24 dev eth0"));
        let user =
            format!("env -i -C {home} PATH={bin}:/usr/bin:/bin XDG_RUNTIME_DIR={home} sh -c");
        for command in commands {
            match command.strip_suffix(" &") {
                Some(job) => {
                    let job = format!("{user} {}", quote(format!("exec {job}")));
                    running.push(Process::start(node, command, &job));
                }
                None => last = node.run(&format!("{user} {}", quote(command))),
            }
        }
    }
    assert_mentions(&last, "from 10.0.0.1:7470");
    assert_mentions(&last, "every byte verified");
    assert_mentions(&last, "over tls");
}

/// The arguments of `kvferry`, if the text runs it.
fn arguments(command: &str) -> Option<Vec<&str>> {
    let is_prefix = |word: &&str| word.contains('=') || ["sudo", "env"].contains(word);
    let mut words = command.split_whitespace().skip_while(is_prefix);
    words.next().filter(|program| program.rsplit('/').next() == Some("kvferry"))?;
    let words = words.take_while(|word| !word.starts_with(['#', '&', '|', '>', ';']));
    Some(words.map(|word| word.trim_matches(['\'', '"'])).collect())
}

/// What clap holds against the arguments. With `--help` at their end, nothing is run.
fn objection(arguments: &[&str]) -> Option<String> {
    let mut kvferry = std::process::Command::new(Program::Kvferry.path());
    let output = kvferry.env_clear().args(arguments).arg("--help").output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn every_command_line_in_the_manual_parses() {
    assert!(objection(&["agent", "--transport", "udp"]).is_some());
    let (mut checked, mut faults) = (0, Vec::new());
    for (path, page) in pages() {
        let (whole, prose) = (blocks(&page).concat(), prose(&page));
        let whole = whole.iter().map(|line| (line.as_str(), false));
        for (line, in_prose) in whole.chain(prose.split('`').skip(1).step_by(2).map(|s| (s, true)))
        {
            let Some(arguments) = arguments(line) else { continue };
            checked += 1;
            // Prose may name a flag with a placeholder for its value, or with none.
            let excused = |why: &String| {
                let placeholder = |word: &&str| word.contains(|c: char| c.is_ascii_uppercase());
                let blamed = |word: &&str| why.contains(&format!("invalid value '{word}'"));
                why.contains("a value is required")
                    || arguments.iter().any(|word| placeholder(word) && blamed(word))
            };
            let why = objection(&arguments).filter(|why| !(in_prose && excused(why)));
            faults.extend(why.map(|why| format!("{}: `{line}`: {why}", path.display())));
        }
    }
    assert!(checked > 20 && faults.is_empty(), "of {checked}:\n{}", faults.join("\n"));
}

/// As GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let prose = prose(page).to_lowercase();
    let headings = prose.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let dropped = |c: char| !c.is_alphanumeric() && !" -_".contains(c);
    headings.map(|(_, heading)| heading.replace(dropped, "").replace(' ', "-")).collect()
}

#[test]
fn every_relative_link_in_the_manual_leads_somewhere() {
    let (mut checked, mut broken) = (0, Vec::new());
    for (path, page) in pages() {
        let prose: String = prose(&page).split('`').step_by(2).collect();
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || anchors(&std::fs::read_to_string(&target).unwrap());
            if !target.exists() || !(anchor.is_empty() || has_anchor().contains(&anchor.into())) {
                broken.push(format!("{}: {link}", path.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 20 && broken.is_empty(), "of {checked}:\n{}", broken.join("\n"));
}

#[test]
fn the_manual_lists_every_flag_of_the_agent() {
    let mut kvferry = std::process::Command::new(Program::Kvferry.path());
    let help = String::from_utf8(kvferry.args(["agent", "-h"]).output().unwrap().stdout).unwrap();
    let flags = help.lines().filter_map(|line| line.split_whitespace().next());
    let flags: Vec<_> = flags.filter(|word| word.starts_with("--")).collect();
    assert!(flags.len() > 10);
    let page = read("docs/configuration.md");
    flags.iter().for_each(|flag| assert_mentions(&page, &format!("`{flag}")));
}

#[test]
fn an_agent_serves_with_the_settings_that_deploy_ships() {
    let (node, identity) = (Network::create().add_node(), Identity::create());
    let manifest = read("deploy/kubernetes/agent.yaml").replace("$(NODE_IP)", "127.0.0.1");
    let variables = manifest.lines().filter_map(|line| {
        let (name, value) = line.split_once("{name: KVFERRY_")?.1.split_once(", value: ")?;
        Some(format!("KVFERRY_{name}={}", value.strip_suffix('}')?))
    });
    let variables = format!("env {}", variables.collect::<Vec<_>>().join(" "));
    let file = format!("--config {}", quote(repository("deploy/agent.toml").to_string_lossy()));
    for (wrapper, args) in [(variables, String::new()), (String::new(), file)] {
        let command = AgentCommand { wrapper, args, ..AgentCommand::new(&node, &identity, "auto") };
        let _agent = command.start();
        assert_eq!(node.run("curl -sf --noproxy '*' http://127.0.0.1:9470/readyz"), "ok");
    }
}

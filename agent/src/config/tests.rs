use std::path::Path;
use std::{env, fs, process};

use clap::{Args, Command, FromArgMatches};
use tempfile::TempDir;

use super::*;

const MANUAL: &str = include_str!("../../../docs/configuration.md");

fn command() -> Command {
    AgentArgs::augment_args(Command::new("agent").no_binary_name(true))
}

fn resolve(command: Command, line: &str) -> Result<Config> {
    Config::resolve(AgentArgs::from_arg_matches(
        &command.try_get_matches_from(line.split_whitespace())?,
    )?)
}

/// Ignores the variables of whoever runs the tests.
fn flags(line: &str) -> Result<Config> {
    resolve(command().mut_args(|flag| flag.env(None)), line)
}

fn file(text: impl AsRef<[u8]>, line: &str) -> Result<Config> {
    let dir = TempDir::new()?;
    let path = dir.path().join("agent.toml");
    fs::write(&path, text)?;
    flags(&format!("--config {} {line}", path.display()))
}

#[track_caller]
fn assert_says(result: Result<Config>, cause: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn only_the_identity_is_required_and_nothing_is_exposed_by_default() {
    assert_says(flags(""), "kvferry certs");
    let config = flags("--identity id").unwrap();
    assert_eq!(config.listen.to_string(), "127.0.0.1:7470");
    assert_eq!(
        (config.metrics, &config.transports[..]),
        (None, TransportChoice::Auto.transports())
    );
    assert_eq!(config.drain_timeout, Duration::from_secs(30));
}

#[test]
fn every_setting_means_the_same_as_a_flag_and_as_a_key() {
    let settings = [
        ("socket", "/run/a.sock"),
        ("socket_group", "4242"),
        ("listen", "[::1]:9"),
        ("advertise", "192.0.2.1"),
        ("identity", "/other"),
        ("transport", "TCP"),
        ("connections", "7"),
        ("path", "staged"),
        ("allow_peers", "10.0.0.0/8,fd00::1"),
        ("rdma_devices", "mlx5_0,mlx5_1"),
        ("slot_size", "1MiB"),
        ("device_slot_size", "16MiB"),
        ("device_ring", "host"),
        ("ring_pages", "thp"),
        ("metrics", "127.0.0.1:9"),
        ("drain_timeout", "2m"),
        ("silence", "10s"),
        ("log_slower_than", "250ms"),
        ("log_format", "json"),
    ];
    assert_eq!(
        settings.len(),
        command()
            .get_arguments()
            .filter(|flag| flag.get_id() != "config" && !flag.is_hide_set())
            .count()
    );
    let default = format!("{:?}", flags("--identity /id").unwrap());
    for (key, value) in settings {
        let rest = if key == "identity" { "" } else { "--identity /id" };
        let from_flag =
            format!("{:?}", flags(&format!("--{} {value} {rest}", key.replace('_', "-"))).unwrap());
        assert_ne!(from_flag, default, "{key}");
        assert_eq!(format!("{:?}", file(format!("{key} = '{value}'"), rest).unwrap()), from_flag);
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    // A process cannot safely change its own environment, so the test runs itself again with one.
    if env::var_os("KVFERRY_TEST_CHILD").is_some() {
        let config = resolve(command(), "--transport quic").unwrap();
        assert_eq!(config.transports, [Transport::Quic]);
        assert_eq!(config.rdma_devices, ["b", "c"]);
        assert_eq!(config.log_format, LogFormat::Json);
        return;
    }
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("agent.toml");
    fs::write(
        &path,
        "identity = 'id'\ntransport = 'rdma'\nrdma_devices = ['a']\nlog_format = 'json'",
    )
    .unwrap();
    let child = process::Command::new(env::current_exe().unwrap())
        .arg("flags_beat_variables_which_beat_the_file")
        .envs([
            ("KVFERRY_TEST_CHILD", "1"),
            ("KVFERRY_TRANSPORT", "tcp"),
            ("KVFERRY_RDMA_DEVICES", "b, c"),
        ])
        .env("KVFERRY_CONFIG", path)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

#[test]
fn the_manual_lists_every_setting_and_its_example_works() {
    for flag in command().get_arguments().filter(|flag| !flag.is_hide_set()) {
        let variable = format!("KVFERRY_{}", flag.get_id().as_str().to_uppercase());
        assert_eq!(flag.get_env(), Some(variable.as_ref()));
        assert!(MANUAL.contains(&format!("`--{}", flag.get_long().unwrap())), "{flag:?}");
    }
    let example = MANUAL.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let config = file(example, "").unwrap();
    assert_eq!(config.advertised(config.listen).to_string(), "10.0.0.5:7470");
    assert_eq!(config.allow_peers.len(), 2);
}

#[test]
fn paths_in_the_file_are_relative_to_it() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("agent.toml");
    fs::write(&path, "identity = 'id'\nsocket = '/run/a.sock'").unwrap();
    let config = flags(&format!("--config {}", path.display())).unwrap();
    assert_eq!((config.identity, config.socket), (dir.path().join("id"), "/run/a.sock".into()));
    assert_eq!(
        flags(&format!("--config {} --identity here", path.display())).unwrap().identity,
        Path::new("here")
    );
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let clean = "identity = '/id'\n# slots\nslot-size = 65536\nallow_peers = [\n  '10.0.0.1',\n]\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(
        format!("{:?}", file(&windows, "").unwrap()),
        format!("{:?}", file(clean, "").unwrap())
    );
    assert_says(file(windows + "lisen = 1", ""), "line 7: unknown key \"lisen\"");
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_says(file(utf16, ""), "save it as UTF-8");
}

#[test]
fn spaces_around_a_value_or_after_a_comma_change_nothing() {
    let read = |text| format!("{:?}", file(text, "").unwrap());
    assert_eq!(
        read(
            "identity = ' /id'\nsocket = '/a.sock '\ntransport = 'quic, tls'\nlog_format = 'json '"
        ),
        read("identity = '/id'\nsocket = '/a.sock'\ntransport = 'quic,tls'\nlog_format = 'json'")
    );
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    for (line, cause) in [
        (
            "alow_peers = []",
            "line 3: unknown key \"alow_peers\"; the keys are socket, socket_group, listen",
        ),
        ("config = 'other.toml'", "line 3: unknown key"),
        ("[agent]\npath = 'auto'", "line 3: unknown section \"agent\""),
        (
            "transport = 'udp'",
            "line 3: invalid value \"udp\" for transport: expected one of auto, rdma, tcp, quic, tls, plain",
        ),
        (
            "listen = 'localhost'",
            "line 3: invalid value \"localhost\" for listen: expected HOST:PORT",
        ),
        ("listen = ['127.0.0.1:1']", "line 3: listen takes text in quotes, not this array"),
        ("metrics = false", "line 3: metrics is not a switch; give a value, or leave the key out"),
        ("connections = 2.5", "line 3: invalid value \"2.5\" for connections: expected a number"),
        ("socket = '~/a.sock'", "line 3: socket is \"~/a.sock\", but ~, $VARIABLES and URLs"),
        ("socket = '$XDG_RUNTIME_DIR/a.sock'", "are not expanded"),
        ("socket = 'unix:///a.sock'", "are not expanded"),
        ("listen = 0.0.0.0:7470", "addresses, sizes and times in quotes"),
        ("path =\u{a0}'auto'", "the character U+00A0"),
        ("path = \u{201c}auto\u{201d}", "the character U+201C"),
        ("socket = ''", "line 3: invalid value \"\" for socket"),
        ("allow_peers = ['10.0.0.0/33']", "line 3: invalid value \"10.0.0.0/33\""),
        ("allow_peers = ''", "line 3: invalid value \"\""),
        ("listen = '10.0.5:7470'", "\"10.0.5\" is neither an IP address nor"),
        ("socket_group = 'no such group'", "for socket_group: there is no such group"),
        ("silence = '1s'", "line 3: invalid value \"1s\" for silence: the least is 2s"),
        (
            "drain_timeout = 30",
            "line 3: invalid value \"30\" for drain_timeout: expected a duration",
        ),
        ("log-format = 'json'\nlog_format = 'text'", "line 4: log_format is set twice"),
        ("transport = tcp", "line 3"),
    ] {
        assert_says(file(format!("identity = 'id'\n\n{line}\n"), ""), cause);
    }
    assert_says(file(vec![b'\n'; 2 << 20], ""), "larger than the limit");
}

#[test]
fn sizes_are_read_as_people_write_them_and_bounded() {
    for text in ["262144", "256KiB", "256 kib", "256Ki", "0.25MiB"] {
        assert_eq!(values::slot_size(text), Ok(256 << 10), "{text}");
    }
    assert_eq!(
        (values::slot_size("64KiB"), values::slot_size("1GiB")),
        (Ok(64 << 10), Ok(1 << 30))
    );
    for text in ["0", "60KiB", "65KiB", "1025MiB", "256KB", "99999999999999999999GiB"] {
        assert!(values::slot_size(text).unwrap_err().contains("multiple of 4 KiB"), "{text}");
    }
    for text in ["", "-1MiB", "1,5MiB", "big"] {
        assert!(values::slot_size(text).unwrap_err().contains("expected a size"), "{text}");
    }
}

#[test]
fn durations_are_read_as_people_write_them_and_bounded() {
    for text in ["90s", "1m30s", "1min 30sec", "1.5m", "90 seconds"] {
        assert_eq!(values::timeout(text), Ok(Duration::from_secs(90)), "{text}");
    }
    assert_eq!(values::timeout("0"), Ok(Duration::ZERO));
    assert!(values::timeout("5M").unwrap_err().contains("M is months"));
}

#[test]
fn peers_may_be_listed_repeated_or_bare() {
    let config =
        flags("--identity id --allow-peers 10.0.0.0/8,192.0.2.1 --allow-peers fd00::1").unwrap();
    assert_eq!(format!("{:?}", config.allow_peers), "[10.0.0.0/8, 192.0.2.1/32, fd00::1/128]");
}

#[test]
fn a_wildcard_needs_an_address_to_advertise() {
    for listen in ["0.0.0.0:7470", "[::]:7470"] {
        assert_says(flags(&format!("--identity id --listen {listen}")), "add --advertise");
    }
    assert_says(flags("--identity id --advertise 0.0.0.0"), "unspecified");
    assert_says(flags("--identity id --advertise 192.0.2.1:0"), "port 0");
}

#[test]
fn tickets_carry_the_bound_address_unless_another_is_advertised() {
    for (line, expected) in [
        ("", "127.0.0.1:4000"),
        ("--advertise 192.0.2.1", "192.0.2.1:4000"),
        ("--advertise 192.0.2.1:9", "192.0.2.1:9"),
        ("--advertise fd00::5", "[fd00::5]:4000"),
        ("--advertise [fd00::5]", "[fd00::5]:4000"),
        ("--advertise [fd00::5]:9", "[fd00::5]:9"),
    ] {
        let config = flags(&format!("--identity id --listen 127.0.0.1:0 {line}")).unwrap();
        assert_eq!(config.advertised("127.0.0.1:4000".parse().unwrap()).to_string(), expected);
    }
}

#[test]
fn transports_are_listed_in_order_of_preference() {
    let listed = [Transport::Plain, Transport::Tcp];
    assert_eq!(flags("--identity /id --transport plain,tcp").unwrap().transports, listed);
    for line in ["transport = 'plain,tcp'", "transport = ['plain', 'tcp']"] {
        assert_eq!(file(line, "--identity /id").unwrap().transports, listed);
    }
    for (list, words) in
        [("auto,tls", "part of a list"), ("rdma,tcp", "only one"), ("tls,tls", "twice")]
    {
        let error = flags(&format!("--identity /id --transport {list}")).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

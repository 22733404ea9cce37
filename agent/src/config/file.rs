//! Reads the TOML file by handing each key to the parser of the flag with its name.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ContextKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches, value_parser};
use toml::{Spanned, Value};

use super::AgentArgs;

/// Room for thousands of networks, while a path given by mistake is refused at once.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The settings in the file at `path`, with their own paths made relative to it.
pub(super) fn read(path: &Path) -> Result<AgentArgs> {
    let mut settings = text(path)
        .and_then(|text| parse(&text))
        .with_context(|| format!("cannot use the configuration in {}", path.display()))?;
    let folder = path.parent().unwrap_or(path);
    for setting in [&mut settings.socket, &mut settings.identity].into_iter().flatten() {
        *setting = folder.join(&setting);
    }
    Ok(settings)
}

fn text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than the limit of {MAX_FILE_BYTES} bytes"
    );
    String::from_utf8(bytes).context("it is not UTF-8 text; save it as UTF-8")
}

fn parse(text: &str) -> Result<AgentArgs> {
    let table: BTreeMap<Spanned<String>, Value> =
        toml::from_str(text).map_err(|error| malformed(text, error))?;
    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    // Variables are already in the caller's arguments, and must not be blamed on a line of this file.
    let flags = AgentArgs::augment_args(Command::new("agent").no_binary_name(true))
        .mut_args(|flag| flag.env(None));
    let mut settings = AgentArgs::default();
    let mut seen = HashSet::new();
    for (key, value) in entries {
        let mut apply = || {
            let flag = find(&flags, key.get_ref(), &value)?;
            let name = flag.get_id().as_str();
            ensure!(seen.insert(name), "{name} is set twice");
            let words = words(flag, &value)?;
            let matches =
                flags.clone().try_get_matches_from(words).map_err(|error| explain(name, &error))?;
            anyhow::Ok(settings.update_from_arg_matches(&matches)?)
        };
        apply().with_context(|| format!("line {}", line_number(text, key.span().start)))?;
    }
    Ok(settings)
}

/// The parser says what it expected, but not which of the two usual slips was made.
fn malformed(text: &str, error: toml::de::Error) -> anyhow::Error {
    let at = error.span().map_or(0, |span| span.start);
    let line = text.lines().nth(line_number(text, at) - 1).unwrap_or_default();
    let setting = line.split('#').next().unwrap_or_default();
    let hint = match setting.chars().find(|it| !it.is_ascii() && *it != '\u{feff}') {
        Some(odd) => format!(
            "the line has the character U+{:04X}; type plain spaces and straight quotes",
            odd as u32
        ),
        None => {
            "each line is key = \"value\", with addresses, sizes and times in quotes too".into()
        }
    };
    anyhow!("{error}{hint}")
}

fn line_number(text: &str, at: usize) -> usize {
    text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1
}

/// A key may be spelled like its flag, with hyphens.
fn find<'a>(flags: &'a Command, key: &str, value: &Value) -> Result<&'a Arg> {
    ensure!(
        !value.is_table(),
        "unknown section {key:?}; the file has no sections, only lines of key = value"
    );
    let settings =
        || flags.get_arguments().filter(|flag| flag.get_id() != "config" && !flag.is_hide_set());
    let name = key.replace('-', "_");
    settings().find(|flag| flag.get_id() == &name).with_context(|| {
        let keys: Vec<_> = settings().map(|flag| flag.get_id().as_str()).collect();
        format!("unknown key {key:?}; the keys are {}", keys.join(", "))
    })
}

/// The command line that says the same as `value`.
fn words(flag: &Arg, value: &Value) -> Result<Vec<String>> {
    let name = flag.get_id().as_str();
    let items = match value {
        Value::Array(items) if matches!(flag.get_action(), ArgAction::Append) => items,
        single => std::slice::from_ref(single),
    };
    let mut words = Vec::new();
    for item in items {
        let text = match item {
            Value::String(text) => text.clone(),
            Value::Integer(_) | Value::Float(_) => item.to_string(),
            Value::Boolean(_) => {
                bail!("{name} is not a switch; give a value, or leave the key out")
            }
            other => bail!("{name} takes text in quotes, not this {}", other.type_str()),
        };
        for value in text.split(|it| Some(it) == flag.get_value_delimiter()).map(str::trim) {
            // Taken as it stands, such a path would make the agent create a folder named `~`.
            ensure!(
                flag.get_value_parser().type_id() != value_parser!(PathBuf).type_id()
                    || !(value.starts_with(['~', '$']) || value.starts_with("unix:")),
                "{name} is {value:?}, but ~, $VARIABLES and URLs are not expanded; write the path out"
            );
            words.push(format!("--{}={value}", name.replace('_', "-")));
        }
    }
    Ok(words)
}

/// clap's own message would speak of flags and `--help`.
fn explain(name: &str, error: &clap::Error) -> anyhow::Error {
    let value = error.get(ContextKind::InvalidValue).map(ToString::to_string).unwrap_or_default();
    let choices = error
        .get(ContextKind::ValidValue)
        .map(ToString::to_string)
        .filter(|choices| !choices.is_empty());
    let cause = match (error.source(), choices) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(choices)) => format!("expected one of {choices}"),
        (None, None) => "give a value, or leave the key out".to_owned(),
    };
    anyhow!("invalid value {value:?} for {name}: {cause}")
}

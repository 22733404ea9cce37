//! Reads a golden file. Each line has a value's bytes in hex, a space, and the value in JSON.

use std::collections::BTreeSet;
use std::fmt::Debug;

use kvferry_core::wire::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The two halves of each line that is not a comment.
pub fn lines(file: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = file.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_once(' ').expect("a line has two halves"))
}

/// The lines that follow `# NAME`, up to the next empty one.
pub fn section<'a>(file: &'a str, name: &str) -> &'a str {
    let (_, rest) = file.split_once(&format!("# {name}\n")).expect("the file has this section");
    rest.split("\n\n").next().unwrap()
}

/// The lines of an enum that has gained variants, from each version's file, as one section.
pub fn joined(files: &[&str], name: &str) -> String {
    let sections: Vec<_> = files.iter().map(|file| section(file, name).trim_end()).collect();
    format!("# {name}\n{}", sections.join("\n"))
}

/// Checks that each value of a section is encoded as its line says and decodes back, and returns them.
pub fn values<T>(file: &str, name: &str) -> Vec<T>
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    let values = lines(section(file, name)).map(|(bytes, json)| {
        let value: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
        let encoded = codec::encode(&value);
        assert_eq!(hex(&encoded), bytes, "{name} has changed on the wire: {json}");
        assert_eq!(codec::decode::<T>(&encoded).unwrap(), value);
        value
    });
    let values: Vec<_> = values.collect();
    assert!(!values.is_empty(), "{name} has no line");
    values
}

/// As [`values`], for an enum. Every variant must have a line.
pub fn variants<T>(file: &str, name: &str)
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    let values = values::<T>(file, name);
    let pinned: BTreeSet<_> = values.iter().map(|value| codec::encode(value)[0]).collect();
    let missing = (0..).find(|tag| !pinned.contains(tag)).unwrap();
    let unknown = codec::decode::<T>(&[missing]).is_err_and(|e| e.to_string().contains("variant"));
    assert!(unknown, "variant {missing} of {name} has no line");
}

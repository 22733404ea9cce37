//! Matches the module names that a quantization lists with a model's matrices.

use std::collections::{HashMap, HashSet};

use regex_lite::Regex;

use super::matrix::Matrix;
use crate::plan::invalid;
use crate::plan::json::show;
use kvferry_core::error::{Result, ensure};

/// What checkpoints put before a layer's number, or before a name outside the layers.
const LAYER_PATHS: &str = "model.layers model.language_model.layers language_model.model.layers \
    backbone.layers transformer.h";
const MODEL_PATHS: &str = "model language_model model.language_model language_model.model";
/// Each is tried on every matrix. Real checkpoints have a few hundred.
const MAX_PATTERNS: usize = 4096;

/// Names, globs and regular expressions, each with a value.
pub(super) struct Rules<T> {
    names: HashMap<String, T>,
    patterns: Vec<(Pattern, T)>,
    /// Every word of the above, which shows how this checkpoint spells its names.
    words: HashSet<String>,
}

enum Pattern {
    /// With a dot at each end.
    Glob(String),
    Regex(Regex),
}

impl<T> Default for Rules<T> {
    fn default() -> Self {
        Self { names: HashMap::new(), patterns: Vec::new(), words: HashSet::new() }
    }
}

impl<T: Copy> Rules<T> {
    /// A name or a glob matches whole parts of a module's dotted path, anywhere in it. A regular
    /// expression matches from the path's start.
    pub fn add(&mut self, rule: &str, value: T) -> Result<()> {
        self.words.extend(words(rule).map(String::from));
        let looks_regular = rule.starts_with(".*") || rule.contains('\\');
        let pattern = match rule.strip_prefix("re:").or(looks_regular.then_some(rule)) {
            Some(text) => Pattern::Regex(
                Regex::new(&format!("^(?:{text})"))
                    .map_err(|error| invalid(format!("it has {}: {error}", show(&rule.into()))))?,
            ),
            None if rule.contains('*') => Pattern::Glob(format!(".{rule}.")),
            None => {
                self.names.insert(rule.trim_end_matches(".weight").into(), value);
                return Ok(());
            }
        };
        self.patterns.push((pattern, value));
        let count = self.patterns.len();
        ensure!(count <= MAX_PATTERNS, InvalidArgument, "it has over {MAX_PATTERNS} patterns");
        Ok(())
    }

    /// The value for a matrix of this layer, or of none. Names come before patterns.
    pub fn find(&self, layer: Option<usize>, matrix: &Matrix) -> Option<T> {
        if self.words.is_empty() && self.patterns.is_empty() {
            return None;
        }
        let paths = self.paths(layer, matrix);
        let matches = |pattern: &Pattern| paths.iter().any(|path| pattern.matches(path));
        let by_pattern = || self.patterns.iter().find(|rule| matches(&rule.0)).map(|rule| rule.1);
        paths.iter().find_map(|path| self.by_name(path)).or_else(by_pattern)
    }

    /// The paths that the matrix may have in this checkpoint, with a dot at each end.
    fn paths(&self, layer: Option<usize>, matrix: &Matrix) -> Vec<String> {
        let mut blocks = Vec::new();
        match layer {
            Some(layer) => {
                for root in self.spellings(LAYER_PATHS) {
                    let names = self.spellings(matrix.block);
                    blocks.extend(names.map(|block| format!(".{root}.{layer}.{block}")));
                }
            }
            None => {
                blocks.push(String::new());
                blocks.extend(self.spellings(MODEL_PATHS).map(|root| format!(".{root}")));
            }
        }
        let paths = |block| self.spellings(matrix.name).map(move |name| format!("{block}.{name}."));
        blocks.iter().flat_map(paths).collect()
    }

    /// The usual spelling, and the others that the rules have a word of.
    fn spellings(&self, choices: &'static str) -> impl Iterator<Item = &'static str> {
        let common = |word: &&str| ["model", "layers", "experts", "0"].contains(word);
        let used = move |choice| {
            words(choice).filter(|word| !common(word)).any(|word| self.words.contains(word))
        };
        let choices = choices.split(' ').enumerate();
        choices.filter(move |&(at, choice)| at == 0 || used(choice)).map(|(_, choice)| choice)
    }

    /// The value of the longest run of the path's parts that is a name.
    fn by_name(&self, path: &str) -> Option<T> {
        let dots = Vec::from_iter(path.match_indices('.').map(|(at, _)| at));
        let runs = (2..=dots.len()).rev().flat_map(|length| dots.windows(length));
        runs.map(|run| &path[run[0] + 1..run[run.len() - 1]])
            .find_map(|run| self.names.get(run).copied())
    }
}

impl Pattern {
    fn matches(&self, path: &str) -> bool {
        match self {
            Self::Glob(glob) => glob
                .split('*')
                .try_fold(path, |rest, piece| Some(rest.split_once(piece)?.1))
                .is_some(),
            Self::Regex(regex) => regex.is_match(path.trim_matches('.')),
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

//! How host memory is backed and placed.

use std::fmt;
use std::str::FromStr;

use super::StorageError;

/// Options for [`HostStorage::with_options`](super::HostStorage::with_options).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostOptions {
    pub(super) page_size: PageSize,
    pub(super) numa_node: Option<u32>,
    pub(super) shareable: bool,
}

impl HostOptions {
    /// The pages that back the memory. Ordinary ones by default.
    #[must_use]
    pub fn page_size(self, page_size: PageSize) -> Self {
        Self { page_size, ..self }
    }

    /// The NUMA node to take pages from while it has any. By default, the calling thread's.
    #[must_use]
    pub fn numa_node(self, numa_node: Option<u32>) -> Self {
        Self { numa_node, ..self }
    }

    /// Whether another process, such as the agent, can be given the memory. Off by default.
    #[must_use]
    pub fn shareable(self, shareable: bool) -> Self {
        Self { shareable, ..self }
    }
}

/// The pages that back host memory. Parses from `none`, `thp`, `2MB`, `2MiB`, `1gb` and the like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PageSize {
    /// The system's base pages. `THP_MEM_ALLOC_ENABLE=1` turns this into [`Self::Transparent`].
    #[default]
    Ordinary,
    /// Transparent huge pages where the kernel has them, with a warning if it refuses.
    Transparent,
    /// Reserved HugeTLB pages of 2 MiB, or an error.
    Huge2MiB,
    /// Reserved HugeTLB pages of 1 GiB, or an error.
    Huge1GiB,
}

impl PageSize {
    pub(super) fn hugetlb_bytes(self) -> Option<usize> {
        match self {
            Self::Ordinary | Self::Transparent => None,
            Self::Huge2MiB => Some(2 << 20),
            Self::Huge1GiB => Some(1 << 30),
        }
    }
}

impl FromStr for PageSize {
    type Err = StorageError;

    fn from_str(text: &str) -> Result<Self, StorageError> {
        let word = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        // Pages come only in powers of two, so MB and MiB cannot mean different things.
        let size = word.strip_suffix('b').unwrap_or(&word);
        match (word.as_str(), size.strip_suffix('i').unwrap_or(size)) {
            ("none" | "ordinary", _) => Ok(Self::Ordinary),
            ("thp" | "transparent", _) => Ok(Self::Transparent),
            (_, "2m" | "2048k") => Ok(Self::Huge2MiB),
            (_, "1g" | "1024m" | "1048576k") => Ok(Self::Huge1GiB),
            _ => Err(StorageError::InvalidSetting {
                name: "the page size",
                value: text.chars().take(64).collect(),
                choices: "none, thp, 2MiB and 1GiB",
            }),
        }
    }
}

impl fmt::Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ordinary => "none",
            Self::Transparent => "thp",
            Self::Huge2MiB => "2MiB",
            Self::Huge1GiB => "1GiB",
        })
    }
}

/// Reads an on-or-off environment variable. Unset or empty is `None`.
pub(super) fn switch(name: &'static str) -> Result<Option<bool>, StorageError> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    match value.trim().to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "1" | "true" | "on" | "yes" => Ok(Some(true)),
        "0" | "false" | "off" | "no" => Ok(Some(false)),
        _ => Err(StorageError::InvalidSetting { name, value, choices: "0 and 1" }),
    }
}

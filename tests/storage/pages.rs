use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvferry::{HostOptions, HostStorage, MemoryDescriptor, PageSize, StorageError};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::{MIB, alone, assert_conforms, smaps, smaps_bytes};

const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

fn allocate(len: usize, pages: PageSize, shareable: bool) -> Result<HostStorage, StorageError> {
    HostStorage::with_options(len, &HostOptions::default().page_size(pages).shareable(shareable))
}

fn count(path: &str) -> usize {
    fs::read_to_string(path).map_or(0, |text| text.trim().parse().unwrap())
}

fn asks_for_transparent_pages(storage: &HostStorage) -> bool {
    smaps(storage.addr(), "VmFlags").unwrap().split(' ').any(|flag| flag == "hg")
}

/// A system setting, put back on drop.
struct Setting(String, String);

impl Setting {
    fn change(path: &str, value: impl ToString) -> Self {
        let old = fs::read_to_string(path).unwrap();
        // A list of choices has the current one in brackets.
        let old = old.split(['[', ']']).nth(1).unwrap_or(&old).to_owned();
        fs::write(path, value.to_string()).unwrap();
        Self(path.into(), old)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

#[derive(Default)]
struct Warnings(AtomicUsize);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }
    fn event(&self, _: &Event) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn with_warnings<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let warnings = Arc::new(Warnings::default());
    let outcome = tracing::subscriber::with_default(warnings.clone(), work);
    (outcome, warnings.0.load(Ordering::Relaxed))
}

#[test]
fn page_sizes_parse_as_people_write_them() {
    for (size, spellings) in [
        (PageSize::Ordinary, &["none", "None", "ordinary"][..]),
        (PageSize::Transparent, &["thp", "THP", "transparent"]),
        (PageSize::Huge2MiB, &["2MB", "2MiB", "2m", " 2 mb\r\n", "2Mi", "2048kB"]),
        (PageSize::Huge1GiB, &["1gb", "1GiB", "1G", "1Gi", "1024MB", "1048576kB"]),
    ] {
        for text in spellings.iter().copied().chain([size.to_string().as_str()]) {
            assert_eq!(text.parse::<PageSize>().unwrap(), size, "{text:?}");
        }
    }
}

#[test]
fn an_unknown_page_size_lists_the_choices() {
    for text in ["", "2", "4MB", "2GB", "-2MB", "2MBB", "huge", "２MB", &"9".repeat(MIB)] {
        let message = text.parse::<PageSize>().unwrap_err().to_string();
        assert!(message.ends_with("none, thp, 2MiB and 1GiB") && message.len() < 200, "{message}");
    }
}

#[test]
fn transparent_pages_are_asked_for_only_by_option() {
    alone(&[("THP_MEM_ALLOC_ENABLE", "0")], || {
        let storage = allocate(MIB, PageSize::Transparent, false).unwrap();
        assert!(asks_for_transparent_pages(&storage));
        assert_eq!(smaps_bytes(storage.addr(), "Rss"), 2 * MIB);
        assert!(!asks_for_transparent_pages(&HostStorage::new(MIB).unwrap()));
    });
}

#[test]
fn the_environment_turns_transparent_pages_on() {
    alone(&[("THP_MEM_ALLOC_ENABLE", "1")], || {
        assert!(asks_for_transparent_pages(&HostStorage::new(MIB).unwrap()));
    });
}

#[test]
fn a_switch_that_is_neither_on_nor_off_is_named() {
    alone(&[("THP_MEM_ALLOC_ENABLE", "2")], || {
        assert!(HostStorage::new(MIB).unwrap_err().to_string().contains("THP_MEM_ALLOC_ENABLE"));
    });
}

#[test]
fn hugetlb_fails_with_no_fallback_when_too_few_pages_are_reserved() {
    for (pages, kib, spare) in [(PageSize::Huge2MiB, 2048, 16), (PageSize::Huge1GiB, 1 << 20, 1)] {
        let pool = format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB");
        let most = count(&format!("{pool}/nr_hugepages"))
            + count(&format!("{pool}/nr_overcommit_hugepages"));
        for shareable in [false, true] {
            let error = allocate((most + spare) * kib * 1024, pages, shareable).unwrap_err();
            let message = error.to_string();
            assert!(matches!(error, StorageError::HugePages { .. }), "{message}");
            assert!(message.starts_with(&format!("{} huge pages", most + spare)), "{message}");
            assert!(message.contains(&format!("{pool}/nr_hugepages")), "{message}");
        }
    }
}

#[test]
#[ignore = "changes system settings, as root"]
fn system_hugetlb_works_where_pages_are_reserved() {
    let total = format!("{POOL}/nr_hugepages");
    let _reserved = Setting::change(&total, count(&total) + 2);
    let free = || count(&format!("{POOL}/free_hugepages"));
    let before = free();
    for shareable in [false, true] {
        let storage = allocate(2 * MIB + 1, PageSize::Huge2MiB, shareable).unwrap();
        assert_eq!(smaps_bytes(storage.addr(), "KernelPageSize"), 2 * MIB);
        assert_eq!(free(), before - 2);
        assert_conforms!(storage, 2 * MIB + 1);
        if let Some(fd) = storage.fd() {
            let imported = HostStorage::import(fd.try_clone_to_owned().unwrap(), 100).unwrap();
            assert_eq!(smaps_bytes(imported.addr(), "KernelPageSize"), 2 * MIB);
            storage.retire();
        }
    }
    assert_eq!(free(), before);
}

#[test]
#[ignore = "changes system settings, as root"]
fn system_transparent_pages_are_used_if_allowed_and_warned_of_if_not() {
    alone(&[], || {
        for (setting, allowed) in [("madvise", true), ("never", false)] {
            let _setting = Setting::change(TRANSPARENT, setting);
            let (storage, warnings) =
                with_warnings(|| allocate(16 * MIB, PageSize::Transparent, false).unwrap());
            assert_eq!(smaps_bytes(storage.addr(), "AnonHugePages") > 0, allowed);
            assert_eq!(warnings, usize::from(!allowed));
        }
    });
}

//! Tables for a terminal.

use bytesize::ByteSize;
use comfy_table::{Table, presets};

pub(super) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// With no rows, it says that there is none of what the first column is called.
pub(super) fn table(header: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>) -> String {
    if rows.len() == 0 {
        return format!("\nno {}s\n", header[0]);
    }
    format!(
        "\n{}\n",
        Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
    )
}

//! Writing for a person or for a script. Stored text is escaped, so it cannot steer a terminal.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use comfy_table::{Table, presets};
use http::StatusCode;
use serde_json::Value;

use super::Result;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    /// Prints the `value` or the `text`, whichever was asked for.
    pub(crate) fn print(self, value: Value, text: impl FnOnce() -> String) -> Result<ExitCode> {
        // JSON escapes only the first 32 control characters by itself.
        let in_json = |line| escape(line, |c| format!("\\u{:04x}", u32::from(c)));
        let text = match self.json {
            true => Vec::from_iter(format!("{value:#}").lines().map(in_json)).join("\n"),
            false => text(),
        };
        writeln!(io::stdout(), "{text}")?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns the text as one line, with every control character made visible.
pub(crate) fn printable(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

fn escape(text: &str, escaped: impl Fn(char) -> String) -> String {
    // These break a line, or change the direction of the text after them.
    let is_layout = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if c.is_control() || is_layout(c) { escaped(c) } else { c.into() })
        .collect()
}

/// Aligned columns under a header. Each cell comes with the title of its column.
pub(crate) fn table<const N: usize>(
    rows: impl IntoIterator<Item = [(&'static str, String); N]>,
) -> String {
    let mut rows = rows.into_iter().peekable();
    let header = rows.peek().map(|row| row.each_ref().map(|(title, _)| title.to_string()));
    columns(header.into_iter().chain(rows.map(|row| row.map(|(_, cell)| cell))))
}

pub(crate) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// The text of a cell: the value, or a dash if there is none.
pub(crate) fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn count_of_messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// The result of a try: its error, or else the status of its response.
pub(crate) fn try_result(error: Option<&str>, status: Option<StatusCode>) -> Option<String> {
    error.or(status.as_ref().map(StatusCode::as_str)).map(String::from)
}

pub(crate) fn time(time: SystemTime) -> String {
    // The format has four digits for the year.
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.min(last)).to_string()
}

pub(crate) fn age(age: Duration) -> String {
    humantime::format_duration(Duration::from_secs(age.as_secs())).to_string()
}

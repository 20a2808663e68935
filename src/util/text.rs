//! Quoting input in errors and logs. Input can have any length, and a message must stay short.

use std::borrow::Cow;

/// The most characters that a message quotes of one value. The longest host name has 253.
const MAX_QUOTE: usize = 300;

/// As much of `text` as a message may quote.
pub(crate) fn excerpt(text: &str) -> Cow<'_, str> {
    shorten(text, MAX_QUOTE)
}

/// `text`, with `…` in place of its middle if it has more than `max` characters.
pub(crate) fn shorten(text: &str, max: usize) -> Cow<'_, str> {
    let mut starts = text.char_indices().map(|(start, _)| start);
    match (starts.nth(max / 2), starts.nth_back(max / 2 - 1)) {
        (Some(from), Some(to)) => format!("{}…{}", &text[..from], &text[to..]).into(),
        _ => text.into(),
    }
}

//! Parsing a route's path pattern, such as `/leads/{id}/report`.

use std::borrow::Cow;
use std::fmt;

use url::Url;

use crate::report::ConfigError;
use crate::util::origin::is_dot_segment;

/// Searching the patterns takes one frame of the stack for each segment.
const MAX_SEGMENTS: usize = 64;
/// Common servers refuse a longer URL.
const MAX_BYTES: usize = 8192;

/// A pattern as the user wrote it. A bad one is kept for validation to report.
#[derive(Clone)]
pub(crate) struct Pattern {
    pub(crate) text: Box<str>,
    /// The error is the rule that the text breaks.
    pub(crate) segments: Result<Vec<Segment>, &'static str>,
}

/// One segment of a pattern. Its text is percent-encoded, as the path of a request is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Segment {
    Literal(Box<str>),
    Parameter(Parameter),
    /// All remaining segments, which may be none.
    Rest,
}

/// A segment such as `{id}` or `v{number}.json`. The name makes no difference, so it is not kept.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    prefix: Box<str>,
    suffix: Box<str>,
}

impl Parameter {
    pub(crate) fn matches(&self, segment: &str) -> bool {
        let value =
            segment.strip_prefix(&*self.prefix).and_then(|rest| rest.strip_suffix(&*self.suffix));
        value.is_some_and(|value| !value.is_empty())
    }

    /// Higher for a parameter with more fixed text. Two that match one segment never tie.
    pub(crate) fn specificity(&self) -> (usize, usize) {
        (self.prefix.len() + self.suffix.len(), self.prefix.len())
    }
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Self {
        Self { text: text.into(), segments: parse(text.trim()) }
    }
}

impl Pattern {
    pub(crate) fn error(&self, rule: impl Into<Cow<'static, str>>) -> ConfigError {
        // Only a plain path is quoted. Anything else may be a whole URL, with its secrets.
        if self.text.starts_with('/') && !self.text.contains(['?', '#']) {
            ConfigError::new("path", &self.text, rule)
        } else {
            ConfigError::new("path", format_args!("the path"), rule)
        }
    }
}

/// Shows nothing, since a path may hold a secret.
impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Whether the path of a pattern or of a base URL is within the limits on size.
pub(super) fn is_short_enough(path: &str) -> bool {
    path.len() <= MAX_BYTES && path.split_terminator('/').skip(1).count() <= MAX_SEGMENTS
}

fn parse(text: &str) -> Result<Vec<Segment>, &'static str> {
    if !is_short_enough(text) {
        return Err("has more than 64 segments or 8192 bytes");
    }
    let path = text.strip_prefix('/').ok_or("must start with `/`, and be below the API's URL")?;
    if path.contains(['?', '#']) {
        return Err("must be only a path, without a query or a fragment");
    }
    let segments = path.split_terminator('/').map(segment).collect::<Result<Vec<_>, _>>()?;
    if segments.iter().rev().skip(1).any(|segment| *segment == Segment::Rest) {
        return Err("can have `{*rest}` only as its last segment");
    }
    Ok(segments)
}

fn segment(text: &str) -> Result<Segment, &'static str> {
    if text.is_empty() || is_dot_segment(text) {
        return Err("has an empty segment, or a `.` or `..`");
    }
    // Other routers' syntax would pass for literal text, and the route would never match.
    if text.starts_with(':') || text.contains("${") || text.contains(['<', '>']) {
        return Err("must write a parameter as `{name}`");
    }
    let Some((prefix, rest)) = text.split_once('{') else {
        return literal(text).map(Segment::Literal);
    };
    let (name, suffix) = rest.split_once('}').ok_or("has a `{` without a `}`")?;
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'))
    };
    match name.strip_prefix('*') {
        Some(name) if is_name(name) && prefix.is_empty() && suffix.is_empty() => Ok(Segment::Rest),
        None if is_name(name) => {
            Ok(Segment::Parameter(Parameter { prefix: literal(prefix)?, suffix: literal(suffix)? }))
        }
        _ => Err("must write a parameter as `{name}`, or as a whole segment `{*name}`"),
    }
}

fn literal(text: &str) -> Result<Box<str>, &'static str> {
    if text.contains(['{', '}']) {
        return Err("has a `}` without a `{`, or two parameters in one segment");
    }
    if text.contains('*') {
        return Err("must write a wildcard as `{name}` for one segment, or `{*name}` for the rest");
    }
    if text.contains(|c: char| c.is_whitespace() || c.is_control() || c == '\\') {
        return Err("has a space, a backslash or a control character; percent-encode it");
    }
    // The `_` stops the URL from reading a prefix such as `.` as a relative segment.
    let mut url = Url::parse("http://localhost").expect("this is a URL");
    url.set_path(&format!("/_{text}"));
    Ok(url.path()["/_".len()..].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_pattern_are_equal() {
        for text in ["/caf%C3%A9/{id}", "/café/{other}/", " /café/{id}\n"] {
            assert_eq!(Pattern::from(text).segments, Ok(parse("/café/{id}").unwrap()), "{text}");
        }
    }

    #[test]
    fn a_pattern_may_have_64_segments() {
        assert_eq!(parse(&"/a".repeat(64)).map(|segments| segments.len()), Ok(64));
    }

    #[test]
    fn an_error_quotes_only_a_plain_path() {
        for (text, is_quoted) in [("/x", true), ("/x?key=1", false), ("https://a.com/x", false)] {
            assert_eq!(Pattern::from(text).error("is bad").to_string().contains("/x"), is_quoted);
        }
    }

    #[test]
    fn more_fixed_text_is_more_specific_and_then_a_longer_prefix() {
        let specificity = |text| match segment(text) {
            Ok(Segment::Parameter(parameter)) => parameter.specificity(),
            other => panic!("{other:?}"),
        };
        assert!(
            ["{a}", "{a}x", "x{a}", "{a}xy", "x{a}y"].map(specificity).is_sorted_by(|a, b| a < b)
        );
    }

    #[test]
    fn a_bad_pattern_names_its_fault() {
        for (text, fault) in [
            ("", "start with `/`"),
            ("leads", "start with `/`"),
            ("https://crm.example.com/leads", "start with `/`"),
            ("/leads?page=1", "query"),
            ("/leads//x", "empty segment"),
            ("//", "empty segment"),
            ("/leads/../x", "`..`"),
            ("/leads/%2e/x", "`..`"),
            ("/leads/.%2E", "`..`"),
            ("/leads/:id", "`{name}`"),
            ("/leads/<id>", "`{name}`"),
            ("/leads/${id}", "`{name}`"),
            ("/leads/{}", "`{name}`"),
            ("/leads/{{id}}", "`{name}`"),
            ("/leads/{id:\\d+}", "`{name}`"),
            ("/leads/x{*rest}", "whole segment"),
            ("/leads/{id", "`{` without"),
            ("/leads/id}", "`}` without"),
            ("/leads/{a}-{b}", "two parameters"),
            ("/leads/*", "wildcard"),
            ("/{*rest}/x", "last segment"),
            ("/my leads", "space"),
            ("/my\\leads", "backslash"),
            (&"/a".repeat(65), "64 segments"),
        ] {
            assert!(parse(text).unwrap_err().contains(fault), "{text}: {:?}", parse(text));
        }
    }
}

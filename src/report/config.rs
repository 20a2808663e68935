use std::fmt;
use std::time::Duration;

/// A setting that cannot work. The message names the setting, its value and the rule it breaks.
///
/// ```
/// use reqwest_resilience::Resilience;
///
/// let error = Resilience::builder().max_attempts(0).build().unwrap_err();
/// assert_eq!(error.to_string(), "invalid setting `max_attempts`: 0 must be at least 1");
/// ```
#[derive(Clone, Debug)]
pub struct ConfigError {
    setting: &'static str,
    value: String,
    rule: &'static str,
}

impl ConfigError {
    #[cold]
    pub(crate) fn new(setting: &'static str, value: impl fmt::Debug, rule: &'static str) -> Self {
        let value = format!("{value:?}");
        Self { setting, value, rule }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, value, rule } = self;
        write!(f, "invalid setting `{setting}`: {value} {rule}")
    }
}

impl std::error::Error for ConfigError {}

/// Fails with `rule` unless it `holds`.
#[inline]
pub(crate) fn require(
    holds: bool,
    setting: &'static str,
    value: impl fmt::Debug,
    rule: &'static str,
) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(setting, value, rule)) }
}

#[inline]
pub(crate) fn require_above_zero(
    setting: &'static str,
    value: Option<Duration>,
) -> Result<(), ConfigError> {
    require(value != Some(Duration::ZERO), setting, Duration::ZERO, "must be above zero")
}

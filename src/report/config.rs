//! The error for a bad setting, and the checks that make it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use crate::util::origin::Origin;
use crate::util::text::excerpt;

/// A setting that cannot work. The message names the setting, its value and the rule it breaks.
///
/// A setting of an API or a route is named with its place, such as `apis.crm.routes[0].path`. A
/// value of more than 300 characters is shortened.
///
/// ```
/// use reqwest_resilience::Resilience;
///
/// let error = Resilience::builder().max_attempts(0).build().unwrap_err();
/// assert_eq!(error.to_string(), "invalid setting `max_attempts`: 0 must be at least 1");
/// ```
#[derive(Clone)]
pub struct ConfigError {
    setting: String,
    value: String,
    rule: Cow<'static, str>,
}

impl ConfigError {
    #[cold]
    pub(crate) fn new(
        setting: &'static str,
        value: impl fmt::Debug,
        rule: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            setting: setting.into(),
            value: excerpt(&format!("{value:?}")).into(),
            rule: rule.into(),
        }
    }

    /// Says that the setting belongs to the table at `place`.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { setting: format!("{place}.{}", self.setting), ..self }
    }

    /// Adds `note` in brackets after the rule.
    pub(crate) fn note(self, note: impl fmt::Display) -> Self {
        Self { rule: format!("{} ({})", self.rule, excerpt(&note.to_string())).into(), ..self }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, value, rule } = self;
        write!(f, "invalid setting `{setting}`: {value} {rule}")
    }
}

/// Shows the message, since this is what a `main` that returns the error prints.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConfigError").field(&format_args!("{self}")).finish()
    }
}

impl std::error::Error for ConfigError {}

/// A setting's value that has rules of its own.
pub(crate) trait Validate {
    fn validate(&self) -> Result<(), ConfigError>;
}

impl<T: Validate> Validate for Option<T> {
    fn validate(&self) -> Result<(), ConfigError> {
        self.iter().try_for_each(T::validate)
    }
}

/// Checks one condition. If it is false, the error says that the setting's value breaks `rule`.
pub(crate) fn require(
    is_valid: bool,
    setting: &'static str,
    value: impl fmt::Debug,
    rule: &'static str,
) -> Result<(), ConfigError> {
    if is_valid { Ok(()) } else { Err(ConfigError::new(setting, value, rule)) }
}

pub(crate) fn require_above_zero(
    setting: &'static str,
    value: impl Into<Option<Duration>>,
) -> Result<(), ConfigError> {
    require(value.into() != Some(Duration::ZERO), setting, Duration::ZERO, "must be above zero")
}

/// Checks the origins given to one setting.
pub(crate) fn require_origins<'a>(
    setting: &'static str,
    origins: impl IntoIterator<Item = &'a Origin>,
) -> Result<(), ConfigError> {
    let mut seen = BTreeSet::new();
    for origin in origins {
        if let Origin::Invalid(_) = origin {
            let rule = "must be an origin such as https://api.example.com, \
                        without credentials, path or query";
            return Err(ConfigError::new(setting, origin, rule));
        }
        require(seen.insert(origin), setting, origin, "is given twice")?;
    }
    Ok(())
}

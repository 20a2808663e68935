//! Refusing a reload that drops a protection against a doubled write.
//!
//! A file that is cut short, or read while it is being written, is often still valid. It only
//! leaves settings out. So a reload may loosen one of these settings only by giving its new value,
//! at the level that had the old one.

use std::collections::BTreeSet;

use http::Method;

use super::snapshot::{ApiTargets, IS_SAME_API, Snapshot};
use crate::config::merge::pair_up;
use crate::config::{Config, Layer, Route, Settings};
use crate::report::ConfigError;
use crate::util::origin;

/// One level, before and after a reload.
struct Change<'a> {
    /// What the level itself had set, and what the new config sets there.
    had: &'a Layer,
    given: Option<&'a Layer>,
    /// The settings of its requests.
    old: &'a Settings,
    new: &'a Settings,
    /// The new APIs at or below the level.
    apis: &'a [&'a ApiTargets],
}

impl Change<'_> {
    fn check(&self) -> Result<(), ConfigError> {
        let &Self { had, given, old, new, .. } = self;
        macro_rules! protect {
            ($setting:ident, $is_looser:expr) => {
                let is_given = given.is_some_and(|given| given.$setting.is_some());
                if had.$setting.is_some() && !is_given && $is_looser {
                    return Err(left_out(stringify!($setting)));
                }
            };
        }
        protect!(repeat, new.repeat.capped(Some(old.repeat)) != new.repeat);
        protect!(strict_rejections, old.strict_rejections && !new.strict_rejections);
        protect!(idempotency_keys, !old.idempotency_keys && new.idempotency_keys);
        // The API would not see the key, and writes would still be resent.
        let has_other_header = old.idempotency_header != new.idempotency_header;
        protect!(idempotency_header, has_other_header && self.sends_keys());
        protect!(read_only, !old.read_only && new.read_only);
        Ok(())
    }

    /// Whether any request gets a key in the level's new header. One level may name the header,
    /// while only a level below it turns keys on.
    fn sends_keys(&self) -> bool {
        let below = self.apis.iter().flat_map(|api| api.all()).map(|target| &target.settings);
        below.chain([self.new]).any(|settings| {
            settings.idempotency_keys && settings.idempotency_header == self.new.idempotency_header
        })
    }
}

fn left_out(setting: &'static str) -> ConfigError {
    let rule = "is left out, as in a file that was cut, and a write could then be applied twice; \
                to loosen it, give its new value";
    ConfigError::new(setting, format_args!("the value in force"), rule)
}

/// Compares the new snapshot with the old one. `given` is the config that made the new one.
pub(crate) fn check(old: &Snapshot, given: &Config, new: &Snapshot) -> Result<(), ConfigError> {
    let client = Change {
        had: &old.config.layer,
        given: Some(&given.layer),
        old: &old.default.settings,
        new: &new.default.settings,
        apis: &Vec::from_iter(&new.apis),
    };
    client.check()?;
    check_origins(old, given, new)?;
    check_apis(old, given, new)
}

/// An entry of `idempotency_keys_for` sets the header of its origin.
fn check_origins(old: &Snapshot, given: &Config, new: &Snapshot) -> Result<(), ConfigError> {
    let given = BTreeSet::from_iter(given.idempotency_keys_for.iter().map(|(origin, _)| origin));
    for (origin, header) in &old.config.idempotency_keys_for {
        let [before, after] = [old, new].map(|snapshot| snapshot.of_origin(origin.as_str()));
        if given.contains(origin) || after.settings.idempotency_header == header {
            continue;
        }
        let apis = new.config.apis.iter().zip(&new.apis);
        let apis = apis.filter(|(api, _)| origin::of(api.base()) == origin.as_str());
        let change = Change {
            had: &Layer { idempotency_header: Some(header.clone()), ..Layer::default() },
            given: None,
            old: &before.settings,
            new: &after.settings,
            apis: &Vec::from_iter(apis.map(|(_, targets)| targets)),
        };
        let place = format!("in `idempotency_keys_for` {origin:?}");
        change.check().map_err(|error| error.note(place))?;
    }
    Ok(())
}

fn check_apis(old: &Snapshot, given: &Config, new: &Snapshot) -> Result<(), ConfigError> {
    let pairs = pair_up(&old.config.apis, &new.config.apis, &IS_SAME_API);
    for ((api, targets), index) in old.config.apis.iter().zip(&old.apis).zip(pairs) {
        // A merged config starts with the given APIs, and a merged API with its given routes.
        let given = index.and_then(|index| given.apis.get(index));
        let new_api = index.map(|index| &new.config.apis[index]);
        let new_targets = index.map(|index| &new.apis[index]);
        let after = new_targets.map_or_else(|| new.find(api.base(), None), |api| &api.default);
        let change = Change {
            had: &api.layer,
            given: given.map(|api| &api.layer),
            old: &targets.default.settings,
            new: &after.settings,
            apis: new_targets.as_slice(),
        };
        change.check().map_err(|error| api.locate(error))?;

        let pairs = pair_up(&api.routes, new_api.map_or(&[], |api| &api.routes), &Route::IS_SAME);
        let base = new_api.unwrap_or(api).base();
        for (number, (route, index)) in api.routes.iter().zip(pairs).enumerate() {
            let given = given.zip(index).and_then(|(api, index)| api.routes.get(index));
            let locate = |error: ConfigError| api.locate(error.within(format!("routes[{number}]")));
            // The pattern is itself a path that the route matches.
            let path = route.path.as_ref().map_or("", |path| &path.text);
            let mut url = base.clone();
            url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
            for method in route.methods.as_deref().unwrap_or(&[Method::GET, Method::POST]) {
                let change = Change {
                    had: &route.layer,
                    given: given.map(|route| &route.layer),
                    old: &targets.routes[number].settings,
                    new: &new.find(&url, Some(method)).settings,
                    apis: &[],
                };
                change.check().map_err(locate)?;
            }
        }
    }
    Ok(())
}

//! Refusing a reload that drops a protection against a doubled write.
//!
//! A file that is cut short, or read while it is being written, is often still valid. It only
//! leaves settings out. So a reload may loosen one of these settings only by giving its new value,
//! at the level that had the old one.

use http::Method;

use super::snapshot::{IS_SAME_API, Snapshot};
use crate::config::merge::pair_up;
use crate::config::{Config, Layer, Route, Settings};
use crate::report::ConfigError;

struct Protection {
    setting: &'static str,
    is_set: fn(&Layer) -> bool,
    /// Takes the old and the new settings of a request.
    is_looser: fn(&Settings, &Settings) -> bool,
}

const PROTECTIONS: [Protection; 5] = [
    Protection {
        setting: "repeat",
        is_set: |layer| layer.repeat.is_some(),
        is_looser: |old, new| new.repeat.capped(Some(old.repeat)) != new.repeat,
    },
    Protection {
        setting: "strict_rejections",
        is_set: |layer| layer.strict_rejections.is_some(),
        is_looser: |old, new| old.strict_rejections && !new.strict_rejections,
    },
    Protection {
        setting: "idempotency_keys",
        is_set: |layer| layer.idempotency_keys.is_some(),
        is_looser: |old, new| !old.idempotency_keys && new.idempotency_keys,
    },
    // The API would not see the key, and writes would still be resent.
    Protection {
        setting: "idempotency_header",
        is_set: |layer| layer.idempotency_header.is_some(),
        is_looser: |old, new| {
            new.idempotency_keys && old.idempotency_header != new.idempotency_header
        },
    },
    Protection {
        setting: "read_only",
        is_set: |layer| layer.read_only.is_some(),
        is_looser: |old, new| !old.read_only && new.read_only,
    },
];

/// Compares the new snapshot with the old one. `given` is the config that made the new one.
pub(crate) fn check(old: &Snapshot, given: &Config, new: &Snapshot) -> Result<(), ConfigError> {
    let (before, after) = (&old.default.settings, &new.default.settings);
    check_level(&old.config.layer, Some(&given.layer), before, after)?;

    // A merged config starts with the given APIs, and a merged API with its given routes.
    let pairs = pair_up(&old.config.apis, &new.config.apis, &IS_SAME_API);
    for ((api, targets), index) in old.config.apis.iter().zip(&old.apis).zip(pairs) {
        let given = index.and_then(|index| given.apis.get(index));
        let after =
            index.map_or_else(|| new.find(api.base(), None), |index| &new.apis[index].default);
        check_level(
            &api.layer,
            given.map(|api| &api.layer),
            &targets.default.settings,
            &after.settings,
        )
        .map_err(|error| api.locate(error))?;

        let routes = index.map_or(&[][..], |index| &new.config.apis[index].routes);
        let pairs = pair_up(&api.routes, routes, &Route::IS_SAME);
        let base = index.map_or(api, |index| &new.config.apis[index]).base();
        for (number, (route, index)) in api.routes.iter().zip(pairs).enumerate() {
            let given = given.zip(index).and_then(|(api, index)| api.routes.get(index));
            // The pattern is itself a path that the route matches.
            let path = route.path.as_ref().map_or("", |path| &path.text);
            let mut url = base.clone();
            url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
            for method in route.methods.as_deref().unwrap_or(&[Method::GET, Method::POST]) {
                let (before, after) = (&targets.routes[number], new.find(&url, Some(method)));
                check_level(
                    &route.layer,
                    given.map(|route| &route.layer),
                    &before.settings,
                    &after.settings,
                )
                .map_err(|error| api.locate(error.within(format_args!("routes[{number}]"))))?;
            }
        }
    }
    Ok(())
}

fn check_level(
    old: &Layer,
    given: Option<&Layer>,
    before: &Settings,
    after: &Settings,
) -> Result<(), ConfigError> {
    let is_dropped = |Protection { is_set, is_looser, .. }: &&Protection| {
        is_set(old) && !given.is_some_and(is_set) && is_looser(before, after)
    };
    PROTECTIONS.iter().find(is_dropped).map_or(Ok(()), |Protection { setting, .. }| {
        let rule = "is left out, as in a file that was cut, and a write could then be applied twice; \
                    to loosen it, give its new value";
        Err(ConfigError::new(setting, format_args!("the value in force"), rule))
    })
}

//! The form that a [`Config`] has in a file.
//!
//! This module checks only the form: that each key is known, and each value has the right shape.
//! Whether the values can work is checked later, by the same code that checks the builder's.

mod limits;
mod mechanisms;
mod scalars;
mod value;

use http::Method;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::value::{Entries, Field, Value};
use super::api::BaseUrl;
use super::endpoints::EndpointSettings;
use super::pattern::Pattern;
use super::table::*;
use super::{Api, Config, Route};
use crate::balance::Balance;
use crate::util::origin::Origin;
use crate::util::text::{excerpt, shorten};

/// The most characters of a format's error. Its list of all known keys takes about half of them.
const MAX_ERROR: usize = 2000;

/// Declares the table of one level. Its keys are the level's own, then those of its [`Layer`], and
/// then its children.
///
/// serde's `flatten` would do this too, but it cannot refuse an unknown key.
macro_rules! level {
    ($name:ident {
        own: { $($own:ident: $own_type:ty,)* },
        layer: [$({ $($key:ident: $type:ty,)* })*],
        children: { $($child:ident: $child_type:ty,)* },
    }) => {
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of settings")]
        struct $name {
            $(#[serde(skip_serializing_if = "Field::is_absent")] $own: Field<$own_type>,)*
            $($(#[serde(skip_serializing_if = "Field::is_absent")] $key: Field<$type>,)*)*
            /// The builder's name for `deadline = "off"`.
            #[serde(skip_serializing)]
            no_deadline: Field<bool>,
            $(#[serde(skip_serializing_if = "Option::is_none")] $child: Option<$child_type>,)*
        }

        impl $name {
            fn from_layer(layer: &Layer) -> Self {
                Self { $($($key: Field(layer.$key.clone()),)*)* ..Self::default() }
            }

            fn take_layer<E: serde::de::Error>(&mut self) -> Result<Layer, E> {
                match (self.no_deadline.0, self.deadline.0.flatten()) {
                    (Some(true), None) => self.deadline = Field(Some(None)),
                    (None, _) | (Some(false), Some(_)) => {}
                    _ => return Err(E::custom("give either `no_deadline = true` or a `deadline`")),
                }
                Ok(Layer { $($($key: self.$key.0.take(),)*)* ..Layer::default() })
            }
        }
    };
}

macro_rules! levels {
    (
        call_settings: $call:tt route_settings: $route:tt code_settings: $code:tt
        hook_settings: $hook:tt path_settings: $path:tt api_settings: $api:tt client_settings: $client:tt
    ) => {
        level!(ClientTable {
            own: { propagate_to: Vec<Origin>, },
            layer: [$client $call $route $api],
            children: {
                idempotency_keys_for: Entries<HeaderName>,
                rate_limit_for: Entries<RateLimit>,
                apis: Entries<Api>,
            },
        });
        level!(ApiTable {
            own: {
                url: BaseUrl,
                endpoints: Vec<BaseUrl>,
                balance: Balance,
                endpoints_share_keys: bool,
            },
            layer: [$call $route $path $api],
            children: { routes: Vec<Field<Route>>, },
        });
        level!(RouteTable {
            own: { name: Arc<str>, path: Pattern, methods: Vec<Method>, },
            layer: [$call $route $path],
            children: {},
        });
    };
}

with_keys!(levels);

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table: ClientTable =
            serde_path_to_error::deserialize(deserializer).map_err(explain)?;
        Ok(Self {
            layer: table.take_layer()?,
            propagate_to: table.propagate_to.0,
            idempotency_keys_for: by_origin(table.idempotency_keys_for),
            rate_limit_for: by_origin(table.rate_limit_for),
            apis: (table.apis.into_iter().flat_map(|apis| apis.0))
                .map(|(name, api)| Api { name: name.into(), ..api })
                .collect(),
        })
    }
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys =
            self.idempotency_keys_for.iter().map(|(origin, header)| (origin.as_str(), header));
        let limits = self.rate_limit_for.iter().map(|(origin, limit)| (origin.as_str(), limit));
        let table = ClientTable {
            propagate_to: Field(self.propagate_to.clone()),
            idempotency_keys_for: Entries::unless_empty(keys),
            rate_limit_for: Entries::unless_empty(limits),
            apis: Entries::unless_empty(self.apis.iter().map(|api| (&*api.name, api))),
            ..ClientTable::from_layer(&self.layer)
        };
        table.serialize(serializer)
    }
}

/// Adds the key's path to a format's error, since formats differ in what they say about the place.
/// It also shortens the error, in which a format may quote a whole key or line.
fn explain<E: serde::de::Error>(error: serde_path_to_error::Error<E>) -> E {
    let (path, whole) = (error.path().to_string(), error.inner().to_string());
    // A path with no key is `.`, and one that ends at a key that cannot be read ends in `?`.
    let path = path.trim_end_matches(['.', '?']);
    let needs_no_path = path.is_empty() || (path.contains('.') && whole.contains(path));
    let short_words = String::from_iter(whole.split_inclusive(char::is_whitespace).map(excerpt));
    match shorten(&short_words, MAX_ERROR) {
        text if needs_no_path && text == whole => error.into_inner(),
        text if path.is_empty() => E::custom(text),
        text => E::custom(format_args!("invalid setting `{}`: {text}", excerpt(path))),
    }
}

fn by_origin<T>(entries: Option<Entries<T>>) -> Vec<(Origin, T)> {
    let entries = entries.into_iter().flat_map(|entries| entries.0);
    entries.map(|(origin, value)| (origin.as_str().into(), value)).collect()
}

/// The name is the table's key, so it is filled in by the caller.
impl Value for Api {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = ApiTable::deserialize(deserializer)?;
        let layer = table.take_layer()?;
        let routes = table.routes.into_iter().flatten().filter_map(|route| route.0).collect();
        let endpoints = EndpointSettings {
            urls: table.endpoints.0,
            balance: table.balance.0,
            share_keys: table.endpoints_share_keys.0,
        };
        Ok(Self { name: "".into(), url: table.url.0, layer, routes, endpoints })
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let routes = Vec::from_iter(self.routes.iter().map(|route| Field(Some(route.clone()))));
        let table = ApiTable {
            url: Field(self.url.clone()),
            routes: (!routes.is_empty()).then_some(routes),
            endpoints: Field(self.endpoints.urls.clone()),
            balance: Field(self.endpoints.balance),
            endpoints_share_keys: Field(self.endpoints.share_keys),
            ..ApiTable::from_layer(&self.layer)
        };
        table.serialize(serializer)
    }
}

impl Value for Route {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = RouteTable::deserialize(deserializer)?;
        let layer = table.take_layer()?;
        Ok(Self { name: table.name.0, path: table.path.0, methods: table.methods.0, layer })
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let table = RouteTable {
            name: Field(self.name.clone()),
            path: Field(self.path.clone()),
            methods: Field(self.methods.clone()),
            ..RouteTable::from_layer(&self.layer)
        };
        table.serialize(serializer)
    }
}

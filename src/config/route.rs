//! Settings for some paths of an API.

use std::sync::Arc;

use http::Method;

use super::merge::{IsSame, pair_up, unpaired};
use super::pattern::{Pattern, Segment};
use super::{Layer, table, validate_name};
use crate::report::{ConfigError, require};
use crate::util::text::excerpt;

const MAX_ROUTES: usize = 1000;
/// IANA lists about 40.
const MAX_METHODS: usize = 64;

/// Settings for the requests to an [`Api`](crate::Api) that match a path pattern.
///
/// | Pattern, below the API's URL | Matches |
/// | --- | --- |
/// | `/leads` | That path, and nothing below it |
/// | `/leads/{id}` | Any one segment in place of `{id}` |
/// | `/leads/{id}.json` | Any one segment that ends in `.json` |
/// | `/files/{*rest}` | `/files`, and everything below it |
///
/// A request takes one route. If several match, the most specific one counts, comparing segments
/// from the left. For one pattern, a route with [`methods`](Self::methods) comes before one
/// without. Case matters, but a last or doubled slash in a request does not.
///
/// What the route leaves unset comes from its API. Its limits apply in addition to the API's.
/// It shares the API's retry budget and circuit.
///
/// ```
/// use reqwest::Method;
/// use reqwest_resilience::{Api, RateLimit, Route};
///
/// let search = Route::new("/search")
///     .name("search")
///     .methods([Method::POST])
///     .read_only(true)
///     .rate_limit(RateLimit::per_minute(30));
/// let api = Api::new("catalog", "https://catalog.example.com").route(search);
/// ```
///
/// # Errors
///
/// `build` and `reload` fail on a bad pattern, and if two routes of an API have the same name, or
/// the same pattern and a method in common. An API can have 1,000 routes, a pattern 64 segments and
/// 8,192 bytes, and a name 128 bytes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(crate) name: Option<Arc<str>>,
    /// A file may omit the path if the builder has a route of the same name.
    pub(crate) path: Option<Pattern>,
    /// `None` stands for all methods.
    pub(crate) methods: Option<Vec<Method>>,
    pub(crate) layer: Layer,
}

impl Route {
    /// A route for every method, at a `path` such as `/leads/{id}`.
    pub fn new(path: impl AsRef<str>) -> Self {
        let path = Some(path.as_ref().into());
        Self { name: None, path, methods: None, layer: Layer::default() }
    }

    /// Names the route. The name is the `operation` label in logs and metrics, and a
    /// [`Config`](crate::Config) can refer to the route by it.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { name: Some(name.as_ref().into()), ..self }
    }

    /// Limits the route to these methods, of which there can be up to 64. A file can name only the
    /// methods that IANA lists, `LIST` and `PURGE`.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        Self { methods: Some(methods.into_iter().collect()), ..self }
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.layer
    }

    /// Two routes are versions of one if they have the same name, or match the same requests.
    pub(crate) const IS_SAME: [IsSame<Self>; 2] = [Self::has_same_name, Self::has_same_requests];

    /// The pattern's segments. `None` if the pattern is missing or bad.
    pub(crate) fn segments(&self) -> Option<&[Segment]> {
        self.path.as_ref()?.segments.as_deref().ok()
    }

    /// This route laid over the builder's version of it.
    pub(crate) fn over(&self, code: &Self) -> Self {
        Self {
            name: self.name.as_ref().or(code.name.as_ref()).cloned(),
            path: self.path.as_ref().or(code.path.as_ref()).cloned(),
            methods: self.methods.as_ref().or(code.methods.as_ref()).cloned(),
            layer: self.layer.over(&code.layer),
        }
    }

    /// Describes the requests that it matches, such as `/leads/{id} GET PUT`.
    pub(crate) fn requests(&self) -> String {
        let mut words = Vec::from_iter(self.methods.iter().flatten().map(Method::as_str));
        words.sort_unstable();
        words.splice(..0, self.path.as_ref().map(|path| &*path.text));
        words.join(" ")
    }

    fn has_same_name(&self, other: &Self) -> bool {
        self.name.is_some() && self.name == other.name
    }

    fn has_same_requests(&self, other: &Self) -> bool {
        let covers = |a: &Self, b: &Self| match (&a.methods, &b.methods) {
            (Some(a), Some(b)) => b.iter().all(|method| a.contains(method)),
            (a, b) => a == b,
        };
        self.segments() == other.segments() && covers(self, other) && covers(other, self)
    }

    /// Whether some request matches both routes equally well.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.segments() == other.segments()
            && match (&self.methods, &other.methods) {
                (Some(a), Some(b)) => a.iter().any(|method| b.contains(method)),
                (a, b) => a == b,
            }
    }

    fn validate(&self, earlier: &[Self]) -> Result<(), ConfigError> {
        if let Some(name) = &self.name {
            validate_name("name", name)?;
            let is_repeated = earlier.iter().any(|other| self.has_same_name(other));
            require(!is_repeated, "name", name, "is given twice")?;
        }
        if let Some(path @ Pattern { segments: Err(rule), .. }) = &self.path {
            return Err(path.error(*rule));
        }
        if let Some(methods) = &self.methods {
            let rule = "would match nothing; leave it out to match every method";
            require(!methods.is_empty(), "methods", methods, rule)?;
            let rule = "is over the limit of 64 methods";
            require(methods.len() <= MAX_METHODS, "methods", methods.len(), rule)?;
        }
        self.layer.validate()
    }
}

table::call_settings!(Route);
table::route_settings!(Route);
table::code_settings!(Route);
table::hook_settings!(Route);
table::path_settings!(Route);

/// Checks the routes of the builder or of a `Config` alone. They may still be incomplete.
pub(crate) fn validate_each(routes: &[Route]) -> Result<(), ConfigError> {
    let rule = "is over the limit of 1000 routes";
    require(routes.len() <= MAX_ROUTES, "routes", routes.len(), rule)?;
    for_each(routes, Route::validate)
}

/// Checks that the routes of the builder and the `Config` together are complete, and do not
/// conflict.
pub(crate) fn validate_together(routes: &[Route]) -> Result<(), ConfigError> {
    for_each(routes, |route, earlier| {
        let Some(path) = &route.path else {
            let rule = "is missing, and the code has no route of this name";
            return Err(ConfigError::new("path", format_args!("the path"), rule));
        };
        let Some(other) = earlier.iter().position(|other| route.conflicts_with(other)) else {
            return Ok(());
        };
        Err(path.error(format!("has the same pattern and method as `routes[{other}]`")))
    })
}

/// Refuses a route that looks like a change to one of the builder's, but would be a second route.
///
/// If the two have the same pattern and different methods, one hides the other. Either the new
/// settings would not apply, or the builder's would be lost, and those may forbid a resend.
pub(crate) fn validate_over(routes: &[Route], code: &[Route]) -> Result<(), ConfigError> {
    let pairs = pair_up(routes, code, &Route::IS_SAME);
    let unpaired = Vec::from_iter(unpaired(code, &pairs));
    for_each(routes, |route, earlier| {
        let is_new = pairs[earlier.len()].is_none();
        let Some(path) = route.path.as_ref().filter(|_| is_new) else { return Ok(()) };
        let hidden = unpaired.iter().find(|other| {
            route.segments() == other.segments()
                && (route.methods.is_none() || other.methods.is_none())
        });
        let methods = match hidden.map(|other| &other.methods) {
            None => return Ok(()),
            Some(None) => "every method".into(),
            Some(Some(list)) => excerpt(&format!("{list:?}")).into_owned(),
        };
        Err(path.error(format!(
            "is also a route in the code, for {methods}; give the same `methods` to change that \
             route, or list both routes"
        )))
    })
}

/// Runs `check` on each route and those before it, and adds the route's place to any error.
pub(super) fn for_each(
    routes: &[Route],
    check: impl Fn(&Route, &[Route]) -> Result<(), ConfigError>,
) -> Result<(), ConfigError> {
    routes.iter().enumerate().try_for_each(|(index, route)| {
        check(route, &routes[..index])
            .map_err(|error| error.within(format_args!("routes[{index}]")))
    })
}

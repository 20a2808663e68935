//! How histories and logs name an endpoint.

use std::fmt;

use url::Url;

use crate::util::origin;

pub(crate) struct EndpointName {
    /// Its place in the API's list, from 0.
    pub(crate) index: usize,
    pub(crate) url: Url,
}

/// Shows only the origin, since some APIs have a secret in their path.
impl fmt::Debug for EndpointName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.index, origin::of(&self.url))
    }
}

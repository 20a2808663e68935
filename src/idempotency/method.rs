//! The IANA registry of HTTP methods, by what a second copy of a request would do.

use http::Method;

const SAFE: &str = "GET HEAD OPTIONS TRACE QUERY PRI PROPFIND REPORT SEARCH";
const IDEMPOTENT: &str = "PUT DELETE ACL BASELINE-CONTROL BIND CHECKIN CHECKOUT COPY LABEL LINK \
    MERGE MKACTIVITY MKCALENDAR MKCOL MKREDIRECTREF MKWORKSPACE MOVE ORDERPATCH PROPPATCH REBIND \
    UNBIND UNCHECKOUT UNLINK UNLOCK UPDATE UPDATEREDIRECTREF VERSION-CONTROL";
#[cfg(feature = "serde")]
const NEITHER: &str = "POST PATCH CONNECT LOCK";

/// Whether `method` only reads.
pub(crate) fn is_safe(method: &Method) -> bool {
    method == Method::GET || is_among(SAFE, method)
}

/// Whether `method` writes, but a second copy of the request changes nothing more.
pub(crate) fn is_idempotent_write(method: &Method) -> bool {
    is_among(IDEMPOTENT, method)
}

/// Whether a second copy of a request with `method` changes nothing more.
pub(crate) fn is_idempotent(method: &Method) -> bool {
    is_safe(method) || is_idempotent_write(method)
}

/// The names of all idempotent methods, with a space before and after each.
pub(crate) fn idempotent_names() -> String {
    format!(" {SAFE} {IDEMPOTENT} ")
}

#[cfg(feature = "serde")]
pub(crate) fn registered() -> impl Iterator<Item = &'static str> {
    [SAFE, IDEMPOTENT, NEITHER].into_iter().flat_map(|list| list.split(' '))
}

fn is_among(list: &str, method: &Method) -> bool {
    // The test for POST only saves the search.
    method != Method::POST && list.split(' ').any(|name| method == name)
}

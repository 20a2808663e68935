//! One reqwest middleware for flaky APIs.

//! What depends on how reqwest works inside: connects, timeouts, bodies and redirects.

mod bodies;
mod client_builder;
mod connects;
mod deadlines;
mod delays;
mod errors;
mod http2;
mod own_client;
mod redirects;
mod slow;
mod timeouts;
mod uploads;

//! Failover and balancing between the endpoints of an API.

mod credentials;
mod reads;
mod throttling;
mod writes;

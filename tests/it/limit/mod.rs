//! Limits on rate, concurrency and cost, and their queues.

mod adaptive_concurrency;
mod concurrency;
mod cost;
mod priority;
mod quotas;
mod rate;
mod refills;
mod routes;
mod unpolled;

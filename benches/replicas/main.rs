//! Eight processes that share a quota or a token through a real `redis-server`, beside eight that
//! share nothing. An argument runs only the scenarios of that module, such as `tokens`.

mod fleet;
mod quotas;
mod replica;
mod store;
#[path = "../support/mod.rs"]
mod support;
mod tokens;
mod vendor;

use self::support::{child, report};

fn main() {
    match child::role::<replica::Role>() {
        Some(role) => role.play(),
        None if support::is_cargo_bench() => support::runtime().block_on(benchmark()),
        None => {}
    }
}

async fn benchmark() {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let is_wanted = |name| only.as_deref().is_none_or(|only| only == name);
    if is_wanted("quotas") {
        report::comparison("One quota for eight processes", &["A local eighth each"]);
        quotas::all().await;
    }
    if is_wanted("tokens") {
        report::comparison("One token for eight processes", &["A token each"]);
        tokens::all().await;
    }
}

//! Users' code can rely on a type's auto traits, and a private field can take them away.

use std::panic::catch_unwind;

use reqwest_resilience::{CallOptions, Scope, ScopeLayer};

#[test]
fn options_and_scopes_can_cross_a_catch_unwind() {
    let values = (CallOptions::new(), Scope::new(), ScopeLayer::default());
    assert!(catch_unwind(|| drop(values.clone())).is_ok());
    assert!(catch_unwind(move || drop(values)).is_ok());
}

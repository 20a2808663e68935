//! Testing your own code against a fake server, with its real retry rules and no real time.
//!
//! ```text
//! cargo run --example testing --features testing
//! ```

use std::time::Duration;

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::testing::{Answer, FakeServer};
use reqwest_resilience::{BoxError, Resilience};

/// The settings of the code under test, as in production.
fn resilience() -> Resilience {
    Resilience::builder().idempotency_keys(true).build().expect("the settings are valid")
}

/// The code under test.
async fn pay(client: &ClientWithMiddleware, cents: u32) -> Result<(), BoxError> {
    let request = client.post("https://bank.example.com/charges").body(cents.to_string());
    request.send().await?.error_for_status()?;
    Ok(())
}

async fn a_payment_survives_a_lost_reply() {
    let bank = FakeServer::script([Answer::lost(), Answer::status(201)]);
    pay(&bank.client(resilience()), 999).await.unwrap();
    assert_eq!(bank.received().len(), 2);
    assert_eq!(bank.applied().len(), 1);
}

async fn a_payment_survives_a_network_that_hangs_and_a_throttle() {
    let throttled = Answer::status(429).header("retry-after", "10");
    let bank = FakeServer::script([throttled, Answer::status(201)]);
    bank.hang_connections(Duration::from_secs(5));
    pay(&bank.client(resilience()), 999).await.unwrap();
    assert!(bank.applied()[0].at() >= Duration::from_secs(15));
}

/// In your project, each of the two is a `#[tokio::test(start_paused = true)]`.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    let (real, paused) = (std::time::Instant::now(), tokio::time::Instant::now());
    a_payment_survives_a_lost_reply().await;
    a_payment_survives_a_network_that_hangs_and_a_throttle().await;
    println!(
        "passed in {:.1?}, and waited {:.1?} on the paused clock",
        real.elapsed(),
        paused.elapsed()
    );
}

//! Testing your own client against wiremock, with its real retry rules and none of the waiting.
//!
//! Do not pause tokio's clock around a real socket: it jumps ahead whenever the test waits for the
//! network, and every timeout fires. Shorten the waits instead.
//!
//! ```text
//! cargo run --example testing
//! ```

use std::time::{Duration, Instant};

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{Backoff, BoxError, CallOptions, Resilience, Scope};
use wiremock::matchers::{method, path};
use wiremock::{Mock, MockServer, ResponseTemplate};

/// The code under test, configured as in production.
struct Weather {
    client: ClientWithMiddleware,
    origin: String,
}

impl Weather {
    fn new(origin: String) -> Result<Self, BoxError> {
        let backoff = Backoff::exponential(Duration::from_secs(2), Duration::from_secs(20));
        let resilience = Resilience::builder().backoff(backoff).build()?;
        let http = resilience.client_builder().no_proxy().build()?;
        Ok(Self { client: ClientBuilder::new(http).with(resilience).build(), origin })
    }

    async fn forecast(&self) -> Result<String, BoxError> {
        let response = self.client.get(format!("{}/forecast", self.origin)).send().await?;
        Ok(response.error_for_status()?.text().await?)
    }
}

/// A scope reaches every call inside it, so the code under test needs no setting for tests.
fn without_waiting() -> Scope {
    let no_backoff = Backoff::exponential(Duration::ZERO, Duration::ZERO);
    Scope::new()
        .options(CallOptions::new().backoff(no_backoff).read_timeout(Duration::from_millis(300)))
}

/// In your project this is a `#[tokio::test]`.
async fn the_forecast_survives_a_503_and_a_silence() -> Result<(), BoxError> {
    let server = MockServer::start().await;
    let silence = ResponseTemplate::new(200).set_delay(Duration::from_secs(60));
    for response in
        [ResponseTemplate::new(503), silence, ResponseTemplate::new(200).set_body_string("sun")]
    {
        let mock = Mock::given(method("GET")).and(path("/forecast")).respond_with(response);
        mock.up_to_n_times(1).expect(1).mount(&server).await;
    }

    let weather = Weather::new(server.uri())?;
    assert_eq!(without_waiting().run(weather.forecast()).await?, "sun");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let start = Instant::now();
    the_forecast_survives_a_503_and_a_silence().await?;
    println!(
        "passed in {:.1?}; with production's waits it would take at least 16 s",
        start.elapsed()
    );
    Ok(())
}

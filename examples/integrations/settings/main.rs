//! Three APIs from one TOML file, with an override from the environment, reloaded under load.
//!
//! ```text
//! cargo run -p integrations --example settings
//! RESILIENCE_APIS__PAYMENTS__RATE_LIMIT__REQUESTS=5 cargo run -p integrations --example settings
//! ```

#[path = "../../support/mod.rs"]
mod support;

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use figment::Figment;
use figment::providers::{Env, Format, Serialized, Toml};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{BoxError, Config, Resilience};
use tokio::time::sleep;

const FILE: &str = include_str!("resilience.toml");
const OVERRIDE: &str = "RESILIENCE_APIS__PAYMENTS__RATE_LIMIT__REQUESTS";

/// A loopback server that stands in for one API.
struct StandIn {
    name: &'static str,
    url: String,
    requests: Arc<AtomicU32>,
}

/// The file, then the environment. A real service would use `Toml::file`, and needs no stand-ins.
fn load(file: &str, stand_ins: &[StandIn]) -> Result<Config, BoxError> {
    let mut sources =
        Figment::from(Toml::string(file)).merge(Env::prefixed("RESILIENCE_").split("__"));
    for StandIn { name, url, .. } in stand_ins {
        sources = sources.merge(Serialized::default(&format!("apis.{name}.url"), url));
    }
    Ok(sources.extract()?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if std::env::var_os(OVERRIDE).is_none() {
        println!("starting again with {OVERRIDE}=30");
        let status = Command::new(std::env::current_exe()?).env(OVERRIDE, "30").status()?;
        std::process::exit(status.code().unwrap_or(1));
    }
    let apis = [stand_in("crm").await?, stand_in("payments").await?, stand_in("search").await?];

    let resilience = Resilience::builder().config(load(FILE, &apis)?).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience.clone()).build();
    for api in apis.iter().cycle().take(8 * apis.len()) {
        tokio::spawn(keep_calling(client.clone(), api.url.clone()));
    }
    watch("the file, and the override for payments", &resilience, &apis).await;

    let incident = FILE.replace("requests = 20", "requests = 5").replace("= false", "= true");
    resilience.reload(load(&incident, &apis)?)?;
    watch("an incident: crm is slowed down, and search is switched off", &resilience, &apis).await;
    assert!(resilience.status()[2].kill_switch());

    let mistake = FILE.replace("requests = 20", "requests = 0");
    let error = resilience.reload(load(&mistake, &apis)?).unwrap_err();
    watch(&format!("a refused reload ({error})"), &resilience, &apis).await;
    assert_eq!(resilience.status()[0].requests_per_second(), Some(5.0));

    resilience.reload(load(FILE, &apis)?)?;
    watch("the first file again", &resilience, &apis).await;
    println!("\nthe settings in force:\n\n{}", toml::to_string(&resilience.config())?);
    Ok(())
}

async fn stand_in(name: &'static str) -> std::io::Result<StandIn> {
    let requests = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&requests);
    let count = move || async move { _ = counter.fetch_add(1, Relaxed) };
    Ok(StandIn { name, url: support::serve(Router::new().fallback(count)).await?, requests })
}

async fn keep_calling(client: ClientWithMiddleware, url: String) {
    loop {
        if client.get(&url).send().await.is_err() {
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Shows what each API gets in one second, and what an admin page would say about it.
async fn watch(title: &str, resilience: &Resilience, apis: &[StandIn]) {
    apis.iter().for_each(|api| api.requests.store(0, Relaxed));
    sleep(Duration::from_secs(1)).await;
    println!("\n{title}");
    for (api, status) in apis.iter().zip(resilience.status()) {
        let (requests, queued) = (api.requests.load(Relaxed), status.queued());
        let circuit = status.circuit_state();
        println!(
            "  {:<9} {requests:>3} requests, {queued} queued, circuit {circuit:?}",
            status.name()
        );
    }
}

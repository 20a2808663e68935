//! The server in `server/main.mjs`.

use std::process::{Command, Stdio};

use reqwest_resilience::{Auth, OAuth2};

use crate::support::daemon::Daemon;
use crate::support::issuer::Storage;
use crate::support::{http, secs};

/// Both have characters that must be encoded.
pub const ID: &str = "my shop";
pub const SECRET: &str = "p@ss: w+rd/%";

pub struct Issuer {
    daemon: Daemon,
    http: reqwest::Client,
}

#[derive(serde::Deserialize)]
pub struct Counts {
    pub issued: u64,
    /// Token requests that got an error.
    pub failed: u64,
    pub revoked: u64,
}

impl Issuer {
    pub async fn start() -> Self {
        let (mut daemon, mut node) = (Daemon::reserve(), Command::new("node"));
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/issuer/server/main.mjs"));
        daemon.run(node.arg(daemon.address.port().to_string()).stdout(Stdio::null())).await;
        Self { daemon, http: http().timeout(secs(60)).build().unwrap() }
    }

    pub fn at(&self, path: &str) -> String {
        format!("http://{}{path}", self.daemon.address)
    }

    /// Makes a grant, and puts its refresh token in a storage that outlives each process.
    pub async fn sign_in(&self) -> Auth {
        let (storage, token) = (Storage::new(), self.get("/sign-in").await);
        storage.row().token = token;
        let oauth = OAuth2::refresh_token(self.at("/token"), ID, Some(SECRET)).unwrap();
        Auth::bearer(self.at(""), oauth).refresh_token_storage(storage)
    }

    /// Completes when the next token has been issued, and its reply is still on its way.
    pub async fn mid_refresh(&self) {
        self.get("/mid-refresh").await;
    }

    pub async fn counts(&self) -> Counts {
        serde_json::from_str(&self.get("/counts").await).unwrap()
    }

    async fn get(&self, path: &str) -> String {
        let response = self.http.get(self.at(path)).send().await.unwrap();
        response.error_for_status().unwrap().text().await.unwrap()
    }
}

//! One connection to a server or a cluster, which is made again after it fails.

use std::fmt;
use std::time::Duration;

use redis::cluster::ClusterClient;
use redis::cluster_async::{ClusterConnection, Connect};
use redis::{AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, RedisResult};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::settings::Valkey;
use super::tls::{self, CONNECT_TIMEOUT, Node};
use crate::report::{ConfigError, require};
use crate::util::sync::Lock;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
/// After a failure to connect, requests fail at once for this long.
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// A connection that has given only errors for this long is replaced. Its server may have become a
/// read-only copy, while the name now leads to another.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

/// Why a request to the store failed. Its text holds no password.
#[derive(Clone, Debug)]
pub(crate) struct StoreError(pub(crate) String);

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) struct Connection {
    server: Server,
    tls: Option<TlsConnector>,
    passwords: Vec<String>,
    /// The last failure to connect. It is locked while connecting, so requests share one attempt.
    connecting: Mutex<Option<(StoreError, Instant)>>,
    open: Lock<Option<OpenPipe>>,
}

enum Server {
    Single(Box<ConnectionInfo>),
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
struct OpenPipe {
    pipe: Pipe,
    since: Instant,
    last_success: Instant,
}

#[derive(Clone)]
enum Pipe {
    Single(Node),
    Cluster(ClusterConnection<Node>),
}

impl Connection {
    /// Checks the settings. It connects at the first request.
    pub(crate) fn new(valkey: &Valkey) -> Result<Self, ConfigError> {
        if let Some(pem) = &valkey.root_certificates {
            let setting = "shared_state.root_certificates";
            let has_one = matches!(CertificateDer::pem_slice_iter(pem).next(), Some(Ok(_)));
            require(
                has_one,
                setting,
                format_args!("the text"),
                "holds no certificate in PEM format",
            )?;
            require(valkey.uses_tls(), setting, format_args!("TLS"), "needs a `rediss://` URL")?;
        }
        let passwords = valkey.nodes.iter().filter_map(|node| node.redis_settings().password());
        let passwords =
            Vec::from_iter(passwords.filter(|text| !text.is_empty()).map(str::to_owned));
        let unusable = |text: String| {
            let rule = format!("cannot be used: {text}");
            ConfigError::new("shared_state", format_args!("the store"), rule)
        };
        let server =
            Server::new(valkey).map_err(|error| unusable(describe(&error, &passwords).0))?;
        let tls = valkey.uses_tls().then(|| tls::connector(valkey.root_certificates.as_deref()));
        let tls = tls.transpose().map_err(|error| unusable(error.to_string()))?;
        Ok(Self { server, tls, passwords, connecting: Mutex::new(None), open: Lock::new(None) })
    }

    pub(crate) async fn send<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let OpenPipe { mut pipe, since, .. } = self.open().await?;
        let result = timeout(RESPONSE_TIMEOUT, pipe.send(command)).await;
        // Only an error that the server has sent has a code.
        let is_answered = matches!(&result, Ok(Err(error)) if error.code().is_some());
        let mut slot = self.open.lock();
        if let Some(open) = slot.as_mut().filter(|open| open.since == since) {
            // A cluster's client replaces the connection to one node by itself.
            let is_broken = !is_answered && matches!(pipe, Pipe::Single(_));
            if matches!(result, Ok(Ok(_))) {
                open.last_success = Instant::now();
            } else if is_broken || open.last_success.elapsed() > GIVE_UP_AFTER {
                *slot = None;
            }
        }
        let result =
            result.map_err(|_| StoreError(format!("no answer within {RESPONSE_TIMEOUT:?}")))?;
        result.map_err(|error| describe(&error, &self.passwords))
    }

    async fn open(&self) -> Result<OpenPipe, StoreError> {
        let mut last_failure = self.connecting.lock().await;
        if let Some(open) = &*self.open.lock() {
            return Ok(open.clone());
        }
        if let Some((error, _)) =
            last_failure.as_ref().filter(|(_, at)| at.elapsed() < RECONNECT_AFTER)
        {
            return Err(error.clone());
        }
        self.tls.iter().for_each(tls::use_on_this_thread);
        let pipe = match timeout(CONNECT_TIMEOUT, self.server.connect()).await {
            Ok(result) => result.map_err(|error| describe(&error, &self.passwords)),
            Err(_) => Err(StoreError(format!("no connection within {CONNECT_TIMEOUT:?}"))),
        };
        let now = Instant::now();
        let pipe = pipe.inspect_err(|error| *last_failure = Some((error.clone(), now)))?;
        Ok(self.open.lock().insert(OpenPipe { pipe, since: now, last_success: now }).clone())
    }
}

impl Server {
    fn new(valkey: &Valkey) -> RedisResult<Self> {
        if !valkey.is_cluster {
            return Ok(Self::Single(Box::new(valkey.nodes[0].clone())));
        }
        let builder = ClusterClient::builder(valkey.nodes.clone())
            .connection_timeout(CONNECT_TIMEOUT / 2)
            .response_timeout(RESPONSE_TIMEOUT)
            // Enough to follow a slot that has moved. Callers repeat all else at their own pace.
            .retries(3)
            .min_retry_wait(10)
            .max_retry_wait(100);
        Ok(Self::Cluster(Box::new(builder.build()?)))
    }

    async fn connect(&self) -> RedisResult<Pipe> {
        Ok(match self {
            Self::Single(node) => {
                let config = AsyncConnectionConfig::new();
                let config = config.set_connection_timeout(None).set_response_timeout(None);
                Pipe::Single(Node::connect_with_config(ConnectionInfo::clone(node), config).await?)
            }
            Self::Cluster(client) => Pipe::Cluster(client.get_async_generic_connection().await?),
        })
    }
}

impl Pipe {
    async fn send<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(pipe) => command.query_async(pipe).await,
            Self::Cluster(pipe) => command.query_async(pipe).await,
        }
    }
}

/// Removes the passwords, since a server may quote the `AUTH` command that it refuses.
fn describe(error: &redis::RedisError, passwords: &[String]) -> StoreError {
    let text = passwords.iter().fold(error.to_string(), |text, secret| text.replace(secret, ".."));
    StoreError(text.replace(char::is_control, " "))
}

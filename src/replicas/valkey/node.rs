//! One server, and the connection to it, which is made again after it fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, RedisError,
    ServerErrorKind, Value,
};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::script::Invocation;
use super::tls::Tls;
use crate::report::BoxError;
use crate::util::sync::Lock;

/// A store answers in milliseconds, and calls wait for it. So both timeouts are short.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
/// After a failure to connect, requests fail at once for this long.
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// A connection that has given only errors for this long is replaced. Its server may have become a
/// read-only copy, while the name now leads to another.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

pub(crate) enum Failure {
    /// The request was not sent.
    NoConnection(String),
    NoAnswer(String),
    Answer(RedisError),
}

pub(crate) struct Node {
    pub(crate) info: ConnectionInfo,
    tls: Option<Tls>,
    /// The last failure to connect. It is locked while connecting, so requests share one attempt.
    connecting: Mutex<Option<(String, Instant)>>,
    open: Lock<Option<OpenConnection>>,
    /// The user lacks the permission for `EVALSHA`.
    needs_whole_scripts: AtomicBool,
}

#[derive(Clone)]
struct OpenConnection {
    connection: MultiplexedConnection,
    since: Instant,
    last_success: Instant,
}

impl Node {
    /// The node connects at its first request.
    pub(crate) fn new(info: ConnectionInfo, tls: Option<Tls>) -> Self {
        let (connecting, open, needs_whole_scripts) = Default::default();
        Self { info, tls, connecting, open, needs_whole_scripts }
    }

    /// Runs a script by its digest. If that fails, this sends the text, which the server keeps.
    pub(crate) async fn run(&self, invocation: &Invocation) -> Result<Value, Failure> {
        if !self.needs_whole_scripts.load(Relaxed) {
            let result = self.send(&invocation.by_digest()).await;
            let Err(Failure::Answer(error)) = &result else { return result };
            match error.kind() {
                ErrorKind::Server(ServerErrorKind::NoScript) => {}
                ErrorKind::Server(ServerErrorKind::NoPerm) => {
                    self.needs_whole_scripts.store(true, Relaxed);
                }
                _ => return result,
            }
        }
        self.send(&invocation.whole()).await
    }

    pub(crate) async fn send(&self, command: &Cmd) -> Result<Value, Failure> {
        let OpenConnection { mut connection, since, .. } =
            self.open().await.map_err(Failure::NoConnection)?;
        let result = match timeout(RESPONSE_TIMEOUT, command.query_async(&mut connection)).await {
            Ok(Ok(value)) => Ok(value),
            // Only an error that the server has sent has a code.
            Ok(Err(error)) if error.code().is_some() => Err(Failure::Answer(error)),
            Ok(Err(error)) => Err(Failure::NoAnswer(error.to_string())),
            Err(_) => Err(Failure::NoAnswer(format!("no answer within {RESPONSE_TIMEOUT:?}"))),
        };
        let mut slot = self.open.lock();
        if let Some(open) = slot.as_mut().filter(|open| open.since == since) {
            match result {
                Ok(_) => open.last_success = Instant::now(),
                Err(Failure::Answer(_)) if open.last_success.elapsed() <= GIVE_UP_AFTER => {}
                Err(_) => *slot = None,
            }
        }
        result
    }

    async fn open(&self) -> Result<OpenConnection, String> {
        let mut last_failure = self.connecting.lock().await;
        if let Some(open) = &*self.open.lock() {
            return Ok(open.clone());
        }
        if let Some((error, at)) = &*last_failure
            && at.elapsed() < RECONNECT_AFTER
        {
            return Err(error.clone());
        }
        let connection = match timeout(CONNECT_TIMEOUT, self.connect()).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no connection within {CONNECT_TIMEOUT:?}")),
        };
        let now = Instant::now();
        let connection =
            connection.inspect_err(|error| *last_failure = Some((error.clone(), now)))?;
        let open = OpenConnection { connection, since: now, last_success: now };
        Ok(self.open.lock().insert(open).clone())
    }

    async fn connect(&self) -> Result<MultiplexedConnection, BoxError> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let (ConnectionAddr::TcpTls { host, port, .. }, Some(tls)) = (self.info.addr(), &self.tls)
        else {
            let client = Client::open(self.info.clone())?;
            return Ok(client.get_multiplexed_async_connection_with_config(&config).await?);
        };
        let stream = tls.connect(host, *port).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(self.info.redis_settings(), stream, config)
                .await?;
        // It ends when the last clone of the connection is dropped.
        tokio::spawn(driver);
        Ok(connection)
    }
}

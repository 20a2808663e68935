//! `Valkey`: where the store is, and how to use it.

use std::fmt;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::report::{ConfigError, require};

const MAX_URLS: usize = 1000;
const MAX_URL_BYTES: usize = 64 * 1024;
/// A shorter lock could not be renewed in time, and a longer one would only prolong a failure.
const SHORTEST_LOCK_LIFE: Duration = Duration::from_millis(100);
const LONGEST_LOCK_LIFE: Duration = Duration::from_secs(10 * 60);

/// A Valkey or Redis server, where the replicas of a service keep the limits and tokens that they
/// share. It needs the feature `valkey`, and Redis 5 or later or any Valkey. Sentinel is not
/// supported.
///
/// Nothing waits for the server here or in `build`, so a service starts while the store is down.
/// A failure to reach it is logged as a warning. `docs/replicas.md` says what happens meanwhile.
///
/// ```no_run
/// use reqwest_resilience::{Api, RateLimit, Resilience, Valkey};
///
/// let crm = Api::new("crm", "https://crm.example.com")
///     .rate_limit(RateLimit::per_second(190).shared(true));
/// let resilience = Resilience::builder()
///     .api(crm)
///     .shared_state(Valkey::new(std::env::var("VALKEY_URL")?)?.replicas(8))
///     .build()?;
/// # Ok::<(), reqwest_resilience::BoxError>(())
/// ```
///
/// # Errors
///
/// [`new`](Self::new) fails on a bad URL, and `build` on any other bad setting. While the store is
/// down, each replica keeps to its part of a limit, and a call fails only if it needs a new [shared
/// token](crate::Auth::shared).
#[derive(Clone)]
#[must_use]
pub struct Valkey {
    /// There is always at least one.
    pub(crate) nodes: Vec<ConnectionInfo>,
    pub(crate) is_cluster: bool,
    pub(crate) root_certificates: Option<Vec<u8>>,
    pub(crate) prefix: String,
    pub(crate) replicas: u32,
    pub(crate) lock_life: Duration,
}

impl Valkey {
    /// One server, at a URL such as `redis://user:password@host:6379/0`. With `rediss://` it uses
    /// TLS. `valkey://` and `valkeys://` mean the same. TLS uses the process's default provider for
    /// rustls, or else aws-lc-rs, and installs none.
    ///
    /// # Errors
    ///
    /// If `url` has another form, or is longer than 64 KiB. The error does not quote it, since it
    /// may hold a password.
    pub fn new(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Ok(Self {
            nodes: vec![parse(url.as_ref())?],
            is_cluster: false,
            root_certificates: None,
            prefix: "resilience".into(),
            replicas: 1,
            lock_life: Duration::from_secs(5),
        })
    }

    /// A cluster, by the URLs of 1 to 1,000 of its nodes.
    ///
    /// With TLS, a node that the cluster announces by its IP address needs a certificate for that
    /// address, or for a host name in these URLs.
    ///
    /// # Errors
    ///
    /// If there are too few or too many URLs, if one is not as [`new`](Self::new) describes, or if
    /// only some use TLS.
    pub fn cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let check = |holds, rule| require(holds, "shared_state", format_args!("the cluster"), rule);
        let urls = Vec::from_iter(urls.into_iter().take(MAX_URLS + 1));
        check((1..=MAX_URLS).contains(&urls.len()), "needs 1 to 1,000 URLs")?;
        let nodes = urls.iter().map(|url| parse(url.as_ref())).collect::<Result<Vec<_>, _>>()?;
        let is_uniform = nodes.iter().all(|node| uses_tls(node) == uses_tls(&nodes[0]));
        check(is_uniform, "needs `rediss://` in all or none of its URLs")?;
        Ok(Self { nodes, is_cluster: true, ..Self::new(&urls[0])? })
    }

    /// Trusts these certificates, in PEM format, in place of the system's. It needs `rediss://`.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificates: Some(pem.into()), ..self }
    }

    /// What every key starts with: 1 to 128 ASCII characters, with no space or brace. The default
    /// is `resilience`.
    ///
    /// Clients with the same prefix count as replicas of one service. Give another prefix to a
    /// service that calls the same API under another account.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How many replicas to assume until the store has counted them. The default is 1.
    ///
    /// A replica that starts while the store is down keeps to each shared limit divided by this.
    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas, ..self }
    }

    /// How long the lock on a token's refresh outlives a replica that dies or freezes. The default
    /// is 5 s, and it can be from 100 ms to 10 min. A live replica renews its lock for as long as
    /// the refresh takes.
    ///
    /// A store that is new, has restarted or has failed over grants no lock for this long.
    pub fn lock_life(self, life: Duration) -> Self {
        Self { lock_life: life, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let Self { prefix, replicas, lock_life, .. } = self;
        // A brace would change which part of a key decides its node in a cluster.
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        let is_valid = (1..=128).contains(&prefix.len()) && prefix.bytes().all(is_plain);
        let rule = "must have 1 to 128 ASCII characters, and no space or brace";
        let quoted = String::from_iter(prefix.chars().take(129));
        require(is_valid, "shared_state.prefix", quoted, rule)?;
        if let Some(pem) = &self.root_certificates {
            let setting = "shared_state.root_certificates";
            let has_one = matches!(CertificateDer::pem_slice_iter(pem).next(), Some(Ok(_)));
            let rule = "holds no certificate in PEM format";
            require(has_one, setting, format_args!("the text"), rule)?;
            require(self.uses_tls(), setting, format_args!("TLS"), "needs a `rediss://` URL")?;
        }
        require(*replicas > 0, "shared_state.replicas", replicas, "must be at least 1")?;
        let is_valid = (SHORTEST_LOCK_LIFE..=LONGEST_LOCK_LIFE).contains(lock_life);
        require(is_valid, "shared_state.lock_life", lock_life, "must be from 100 ms to 10 min")
    }

    pub(crate) fn uses_tls(&self) -> bool {
        uses_tls(&self.nodes[0])
    }
}

fn uses_tls(node: &ConnectionInfo) -> bool {
    matches!(node.addr(), ConnectionAddr::TcpTls { .. })
}

pub(crate) fn host_and_port(node: &ConnectionInfo) -> Option<(&str, u16)> {
    match node.addr() {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            Some((host, *port))
        }
        _ => None,
    }
}

fn parse(url: &str) -> Result<ConnectionInfo, ConfigError> {
    let is_short = url.len() <= MAX_URL_BYTES;
    require(is_short, "shared_state", format_args!("the URL"), "is longer than 64 KiB")?;
    // With `/`, `?` or `#` in the password, a part of it would be taken for the host and logged.
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let is_split =
        after_scheme.rsplit_once('@').is_some_and(|(login, _)| login.contains(['/', '?', '#']));
    url.into_connection_info().ok().filter(|_| !is_split).ok_or_else(|| {
        let rule = "must look like `redis://user:password@host:6379/0`, or start with `rediss://`; \
                    in the password, write `/`, `?` and `#` as `%2F`, `%3F` and `%23`";
        ConfigError::new("shared_state", format_args!("the URL"), rule)
    })
}

impl fmt::Debug for Valkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(self.nodes.iter().map(|node| node.addr().to_string()));
        (f.debug_struct("Valkey").field("nodes", &nodes).field("prefix", &self.prefix))
            .finish_non_exhaustive()
    }
}

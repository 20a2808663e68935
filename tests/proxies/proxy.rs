//! HAProxy or nginx in front of a [`Backend`], with a master process as in production.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use http::Version;
use reqwest::{Certificate, ClientBuilder};

use crate::authority::Authority;
use crate::backend::Backend;
use crate::support::daemon::Daemon;
use crate::support::nginx;

/// A response header: how often the proxy had been reloaded when the answering worker started.
pub const RELOADS: &str = "x-reloads";
/// A response header of nginx: the serial number of the client's connection.
pub const CONNECTION: &str = "x-connection";

/// How long a proxy waits for the backend's answer.
const TIMEOUT: &str = "3s";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Haproxy,
    Nginx,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub program: Program,
    /// What the client speaks, always over TLS. The backend gets HTTP/1.1.
    pub version: Version,
    /// More options for HAProxy's `bind`.
    pub bind: String,
    /// More lines for HAProxy's `listen` section, or for nginx's `location`.
    pub directives: &'static str,
}

impl Setup {
    pub fn haproxy(version: Version) -> Self {
        Self { program: Program::Haproxy, version, bind: String::new(), directives: "" }
    }

    pub fn nginx(version: Version) -> Self {
        Self { program: Program::Nginx, ..Self::haproxy(version) }
    }

    /// Whether it refuses the stream of a request that its backend may have applied.
    pub fn refuses_streams(&self) -> bool {
        (self.program, self.version) == (Program::Haproxy, Version::HTTP_2)
    }

    pub fn with(self, directives: &'static str) -> Self {
        Self { directives, ..self }
    }
}

pub struct Proxy {
    pub setup: Setup,
    /// It signed the proxy's certificate. HAProxy has its root as `root.pem`.
    pub authority: Authority,
    pub reloads: u32,
    /// How many writes its callers have made. Their ids come from this.
    pub writes: Arc<AtomicU64>,
    backend: SocketAddr,
    daemon: Daemon,
}

impl Proxy {
    pub async fn start(setup: Setup, backend: &Backend) -> Self {
        let (authority, daemon) = (Authority::new("known"), Daemon::reserve());
        daemon.write("root.pem", &authority.root());
        daemon.write("server.pem", &authority.issue());
        let (backend, writes) = (backend.address(), Arc::default());
        let mut proxy = Self { setup, authority, reloads: 0, writes, backend, daemon };
        proxy.configure();
        match proxy.setup.program {
            Program::Haproxy => {
                let mut command = Command::new("haproxy");
                proxy.daemon.run(command.args(["-W", "-db", "-f", "haproxy.cfg"])).await;
            }
            Program::Nginx => nginx::run(&mut proxy.daemon).await,
        }
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.daemon.address
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.daemon.address)
    }

    /// Makes a client trust this proxy, and ignore the machine's proxies.
    pub fn trusted_by(&self, builder: ClientBuilder) -> ClientBuilder {
        let root = Certificate::from_pem(self.authority.root().as_bytes()).unwrap();
        builder.no_proxy().tls_certs_only([root])
    }

    /// Starts a graceful reload: new workers take over, and the old ones finish their requests.
    pub fn reload(&mut self) {
        self.reloads += 1;
        self.configure();
        self.daemon.signal(match self.setup.program {
            Program::Haproxy => "USR2",
            Program::Nginx => "HUP",
        });
    }

    fn configure(&self) {
        let Self { setup: Setup { program, version, bind, directives }, reloads, backend, .. } =
            self;
        let address = self.daemon.address;
        if *program == Program::Nginx {
            let http2 = if *version == Version::HTTP_2 { "http2" } else { "" };
            let http = format!(
                "upstream backend {{ server {backend}; keepalive 64; }}
                 limit_req_zone $server_port zone=one_a_minute:32k rate=1r/m;
                 limit_req_zone $server_port zone=fifty_a_second:32k rate=50r/s;
                 server {{
                     listen {address} ssl {http2};
                     ssl_certificate server.pem; ssl_certificate_key server.pem;
                     add_header {RELOADS} {reloads} always;
                     add_header {CONNECTION} $connection always;
                     proxy_read_timeout {TIMEOUT};
                     proxy_http_version 1.1; proxy_set_header Connection '';
                     location / {{ proxy_pass http://backend; {directives} }}
                 }}"
            );
            return nginx::configure(&self.daemon, "", &http);
        }
        let alpn = if *version == Version::HTTP_2 { "h2" } else { "http/1.1" };
        let config = format!(
            "global
                 maxconn 400
                 nbthread 1
             listen api
                 mode http
                 bind {address} ssl crt server.pem alpn {alpn} {bind}
                 timeout client 30s
                 timeout connect 5s
                 timeout server {TIMEOUT}
                 http-after-response set-header {RELOADS} {reloads}
                 {directives}
                 server backend {backend}\n"
        );
        self.daemon.write("haproxy.cfg", &config);
    }
}

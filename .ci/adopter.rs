//! A new user's first program: a retried call, and proof that its client speaks TLS.

use std::io::{Read, Write};
use std::net::TcpListener;

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, Resilience};

const TLS_HANDSHAKE: u8 = 0x16;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let server = std::thread::spawn(move || {
        ["503 Service Unavailable", "200 OK", "400 Bad Request"].map(|status| {
            let (mut socket, mut request) = (listener.accept().unwrap().0, [0; 8192]);
            assert!(socket.read(&mut request).unwrap() > 0);
            let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n");
            socket.write_all(head.as_bytes()).unwrap();
            request[0]
        })
    });

    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();
    assert_eq!(client.get(format!("http://{address}")).send().await?.status(), 200);
    client.get(format!("https://{address}")).send().await.unwrap_err();
    assert_eq!(server.join().unwrap(), [b'G', b'G', TLS_HANDSHAKE]);
    Ok(())
}

//! What the examples share.

use std::io;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;

/// Serves `app` on loopback, and gives its origin.
pub(crate) async fn serve(app: Router) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(origin)
}

/// A body whose connection breaks after `start`.
#[allow(dead_code, reason = "not every example cuts a body")]
pub(crate) fn cut(start: &str) -> Body {
    let end = async {
        // The server sends nothing if the error comes at once.
        tokio::time::sleep(Duration::from_millis(20)).await;
        Err(io::Error::other("cut"))
    };
    Body::from_stream(stream::iter([Ok(start.to_owned())]).chain(stream::once(end)))
}

//! What the examples share.

use axum::Router;
use tokio::net::TcpListener;

/// Serves `app` on loopback, and gives its origin.
pub(crate) async fn serve(app: Router) -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(origin)
}

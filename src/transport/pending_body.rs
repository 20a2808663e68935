//! Finishing a read that reading ahead has begun.
//!
//! The `read_timeout` of a reqwest client runs from the poll that finds no chunk, and is checked
//! before the body. So if we stop reading ahead at such a poll, a caller that comes later than that
//! timeout gets an error, although the chunk came in time.

use std::io;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use reqwest::Body;
use tokio::sync::oneshot;

use super::foreign_body::BoxedBody;
use crate::report::BoxError;

/// The same body, whose next frame is awaited by a task. The task ends if the body is dropped.
#[cold]
pub(super) fn await_next_frame(body: Body) -> Body {
    let (mut sender, receiver) = oneshot::channel();
    let mut frames = BodyStream::new(body).err_into::<BoxError>().fuse();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            next = frames.next() => drop(sender.send(stream::iter(next).chain(frames))),
        }
    });
    let lost = |_| io::Error::new(io::ErrorKind::ConnectionAborted, "the runtime has shut down");
    let frames = receiver.map_err(lost).err_into().try_flatten_stream();
    Body::wrap(BoxedBody::new(StreamBody::new(frames), None))
}

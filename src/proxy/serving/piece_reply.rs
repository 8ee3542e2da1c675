//! A reply that is made in this process, in the shape of one that came from an upstream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, Response, StatusCode};
use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;

use crate::http::TransportFailure;
use crate::inject::Piece;

/// The channel needs no limit, because the gateway reads every reply as fast as it comes.
pub struct PieceReply {
    pieces: UnboundedReceiver<Piece>,
    /// It is dropped with the reply, which is how the sender learns of a hang-up.
    _guard: Box<dyn Send + Sync>,
}

pub struct AbortOnDrop(pub AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn headers(content_type: &'static str) -> HeaderMap {
    HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))])
}

/// Returns the pieces of a reply that is known in full.
pub fn whole(status: u16, mut headers: HeaderMap, body: String) -> [Piece; 3] {
    headers.insert(CONTENT_LENGTH, body.len().into());
    [Piece::Head(status, headers), Piece::Body(body.into()), Piece::End(None)]
}

impl PieceReply {
    pub fn channel() -> (UnboundedSender<Piece>, Self) {
        let (sender, pieces) = unbounded_channel();
        (sender, Self { pieces, _guard: Box::new(()) })
    }

    pub fn of(pieces: [Piece; 3]) -> Self {
        let (sender, reply) = Self::channel();
        pieces.into_iter().for_each(|piece| drop(sender.send(piece)));
        reply
    }

    pub fn guarded_by(self, guard: impl Send + Sync + 'static) -> Self {
        Self { _guard: Box::new(guard), ..self }
    }

    /// Waits for the head.
    pub async fn into_response(mut self) -> Result<reqwest::Response, TransportFailure> {
        let (status, headers) = match self.pieces.recv().await {
            Some(Piece::Head(status, headers)) => (status, headers),
            Some(Piece::End(Some(failure))) => return Err(failure),
            _ => return Err(TransportFailure::saying("the reply ended before it began")),
        };
        let mut response = Response::new(reqwest::Body::wrap(self));
        *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        *response.headers_mut() = headers;
        Ok(response.into())
    }
}

impl Body for PieceReply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready(match ready!(self.pieces.poll_recv(context)) {
            Some(Piece::Body(bytes)) => Some(Ok(Frame::data(bytes))),
            Some(Piece::End(Some(failure))) => Some(Err(io::Error::other(failure.words))),
            _ => None,
        })
    }
}

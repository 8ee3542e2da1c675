//! Serves a run's live metrics to Prometheus, on a thread of its own.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::Response;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::event_loop::Aside;
use crate::console;
use crate::error::{Error, Result};
use crate::telemetry::RunMetrics;

/// Scrapes are answered one at a time, so that they can take neither sockets nor CPU from the load.
/// Each gets this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it closes the port.
pub struct MetricsEndpoint {
    pub metrics: Arc<RunMetrics>,
    _thread: Aside,
}

impl MetricsEndpoint {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let thread = Aside::start().map_err(|cause| Error::unstartable(&cause))?;
        let listener = TcpListener::bind(address).and_then(|listener| {
            listener.set_nonblocking(true)?;
            thread.within(|| tokio::net::TcpListener::from_std(listener))
        });
        let listener = listener.map_err(|cause| {
            Error::failed(format!("cannot listen on {address}: {cause}"))
                .at("--metrics")
                .help("choose another port")
        })?;
        console::progress(format_args!(
            "Metrics are at http://{}/metrics",
            listener.local_addr().unwrap_or(address)
        ));
        let metrics = Arc::<RunMetrics>::default();
        thread.spawn(answer_scrapes(listener, metrics.clone()));
        Ok(Self { metrics, _thread: thread })
    }
}

async fn answer_scrapes(listener: tokio::net::TcpListener, metrics: Arc<RunMetrics>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(PATIENCE).await;
            continue;
        };
        let service = service_fn(|_| {
            let mut response = Response::new(Body::from(metrics.text()));
            response.headers_mut().extend(
                "text/plain; version=0.0.4".try_into().ok().map(|kind| (CONTENT_TYPE, kind)),
            );
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        let _ = tokio::time::timeout(PATIENCE, connection).await;
    }
}

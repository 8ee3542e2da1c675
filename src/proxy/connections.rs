//! Accepts connections up to a limit, and drains them at the end.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, pin};

use axum::Router;
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, sleep_until, timeout};

use super::client_socket::ClientSocket;
use super::{Proxy, http, routes};
use crate::error::{Error, Exit, Result};
use crate::os::{self, Interrupt};
use crate::{console, units};

/// The listen backlog. The default of 128 would make clients wait seconds to connect during a
/// surge.
const BACKLOG: u32 = 65_535;
/// A client that takes no bytes, or has vanished, loses its connection after this.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Once the gateway is told to stop, a request's head has this long to arrive.
const LAST_HEAD_WAIT: Duration = Duration::from_millis(250);
const LARGEST_HEAD: usize = 64 << 10;
/// The most connections that are being refused at once. Further ones wait in the kernel's backlog.
const MOST_REFUSALS: usize = 256;
const REFUSAL_PATIENCE: Duration = Duration::from_secs(2);
/// How long the rest of a refused request is read.
const REFUSAL_LINGER: Duration = Duration::from_millis(250);
const REFUSAL_BODY: &str = r#"{"error":{"message":"stormgauge gateway: too many connections","type":"gateway_error","code":503}}"#;

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    bind(address)?.listen(BACKLOG).map_err(|cause| cannot_listen(address, &cause))
}

fn bind(address: SocketAddr) -> Result<TcpSocket> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address).map(|()| socket)
    };
    bind().map_err(|cause| cannot_listen(address, &cause))
}

fn cannot_listen(address: SocketAddr, cause: &io::Error) -> Error {
    Error::failed(format!("cannot listen on {address}: {cause}"))
        .at("--listen")
        .help("choose a free port, or 0 for any")
}

/// Has the kernel refuse connections until then. Where it can, the port stays bound, so that it
/// is not given away.
async fn refuse_until(listener: TcpListener, until: Instant) -> Result<TcpListener> {
    let address = listener.local_addr().map_err(|cause| Error::unstartable(&cause))?;
    drop(listener);
    let held = os::BOUND_PORT_REFUSES.then(|| bind(address)).transpose()?;
    sleep_until(until.into()).await;
    let socket = held.map_or_else(|| bind(address), Ok)?;
    socket.listen(BACKLOG).map_err(|cause| cannot_listen(address, &cause))
}

/// Serves until interrupted, and returns once the open requests have ended or the drain time is
/// over.
pub async fn serve(listener: TcpListener, proxy: &Arc<Proxy>, interrupt: &Interrupt) -> Result<()> {
    let (most, router) = (proxy.settings.max_connections, routes::router(proxy.clone()));
    let [slots, refusals] = [most, MOST_REFUSALS].map(|size| Arc::new(Semaphore::new(size)));
    let accept = async {
        let (mut listener, mut disconnection) = (listener, pin::pin!(proxy.disconnection()));
        loop {
            let accepted = tokio::select! {
                biased;
                until = &mut disconnection => {
                    listener = refuse_until(listener, until).await?;
                    disconnection.set(proxy.disconnection());
                    continue;
                }
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, peer)) = accepted else {
                // The process has most likely run out of files, which passes as connections end.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            if let Ok(slot) = slots.clone().try_acquire_owned() {
                let (router, proxy, interrupt) = (router.clone(), proxy.clone(), interrupt.clone());
                tokio::spawn(async move {
                    serve_client(stream, peer.ip().to_canonical(), router, &proxy, &interrupt)
                        .await;
                    drop(slot);
                });
            } else if let Ok(turn) = refusals.clone().acquire_owned().await {
                proxy.metrics.turned_away(axum::http::StatusCode::SERVICE_UNAVAILABLE);
                tokio::spawn(async move {
                    let _ = timeout(REFUSAL_PATIENCE, refuse(stream)).await;
                    drop(turn);
                });
            }
        }
    };
    let ended: Result<()> = interrupt.or(accept).await;
    proxy.is_draining.store(true, Ordering::Relaxed);
    let drain = proxy.settings.drain;
    let limit = units::time(drain);
    console::progress(format_args!("Letting open requests finish, for up to {limit}"));
    if timeout(drain, slots.acquire_many(most as u32)).await.is_err() {
        let open = units::counted((most - slots.available_permits()) as u64, "connection");
        console::warning(format_args!("the drain ran out, and {open} had to be cut"));
    }
    ended.or_else(|error| if error.exit == Exit::Interrupted { Ok(()) } else { Err(error) })
}

async fn serve_client(
    stream: TcpStream,
    peer: IpAddr,
    router: Router,
    proxy: &Proxy,
    interrupt: &Interrupt,
) {
    let _ = tune(&stream);
    let (router, socket) = (TowerToHyperService::new(router), ClientSocket::new(stream));
    let service = service_fn(|mut request: hyper::Request<_>| {
        let (version, socket) = (request.version(), socket.clone());
        socket.request_began();
        request.extensions_mut().insert(peer);
        router.call(request).map_ok(move |reply| socket.reply_began(version, reply))
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(proxy.settings.header_timeout)
        .max_buf_size(LARGEST_HEAD)
        // The socket itself finds out whether a client that has stopped sending has gone.
        .half_close(true);
    let mut connection = pin::pin!(builder.serve_connection(TokioIo::new(socket.clone()), service));
    let mut hung_up = pin::pin!(socket.hung_up());
    let mut disconnection = pin::pin!(proxy.disconnection());
    let fell_idle = async {
        sleep(LAST_HEAD_WAIT).await;
        while !socket.is_idle() {
            sleep(LAST_HEAD_WAIT).await;
        }
    };
    proxy.metrics.connections.inc();
    tokio::select! {
        biased;
        _ = disconnection.as_mut() => {}
        _ = connection.as_mut() => {}
        () = hung_up.as_mut() => {}
        _ = interrupt.raised() => {
            // This ends the connection after its request, but would wait for a head that has begun.
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                biased;
                _ = disconnection => {}
                _ = connection => {}
                () = hung_up => {}
                () = fell_idle => {}
            }
        }
    }
    proxy.metrics.connections.dec();
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    // Nagle's algorithm would hold tokens back to batch them.
    stream.set_nodelay(true)?;
    os::set_tcp_user_timeout(stream, STALL_TIMEOUT)?;
    SockRef::from(stream).set_tcp_keepalive(
        &TcpKeepalive::new().with_time(STALL_TIMEOUT / 2).with_interval(STALL_TIMEOUT / 6),
    )
}

async fn refuse(mut stream: TcpStream) -> io::Result<()> {
    let wait_s = http::varied_wait().as_secs();
    let head = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: {wait_s}\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        REFUSAL_BODY.len()
    );
    // Wait for the request, because a client treats a reply that comes before it as a protocol
    // error.
    stream.readable().await?;
    stream.write_all((head + REFUSAL_BODY).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the reply.
    timeout(REFUSAL_LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}

//! A scripted model server on loopback, which remembers every request.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use super::http::{Reply, Request, Socket};

type Routes = dyn Fn(&Request, &mut Reply) -> bool + Send + Sync;
type Script = dyn Fn(&Request, &mut Reply) + Send + Sync;

pub struct Setup {
    pub listener: TcpListener,
    pub tls: Option<Arc<ServerConfig>>,
    /// The server drops a request on a connection that was idle for longer than this. That imitates
    /// a request sent just as the server closes the connection.
    pub idle_limit: Duration,
    /// This handler sees every request first, and returns true if it has answered.
    pub routes: Box<Routes>,
}

pub struct Mock {
    pub url: String,
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    routes: Box<Routes>,
    script: Box<Script>,
    idle_limit: Duration,
    seen: Mutex<Vec<Request>>,
    /// Every accepted socket, kept so that `die` can close it. `None` once the server is dead.
    sockets: Mutex<Option<Vec<Arc<TcpStream>>>>,
}

impl Setup {
    pub fn at(address: &str) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        Self { listener, tls: None, idle_limit: Duration::MAX, routes: Box::new(|_, _| false) }
    }

    pub fn plain() -> Self {
        Self::at("127.0.0.1:0")
    }

    pub fn routes(routes: impl Fn(&Request, &mut Reply) -> bool + Send + Sync + 'static) -> Self {
        Self { routes: Box::new(routes), ..Self::plain() }
    }

    pub fn answering(self) -> Mock {
        self.start(|_, reply| reply.answer())
    }

    /// `script` answers the measured calls. Probes and warm-ups get a plain answer.
    pub fn start(self, script: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Mock {
        let Self { listener, tls, idle_limit, routes } = self;
        let address = listener.local_addr().unwrap();
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        let (seen, sockets) = (Mutex::default(), Mutex::new(Some(Vec::new())));
        let shared =
            Arc::new(Shared { routes, script: Box::new(script), idle_limit, seen, sockets });
        let server = shared.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().map(Arc::new) {
                match &mut *server.sockets.lock().unwrap() {
                    Some(open) => open.push(socket.clone()),
                    None => return,
                }
                let (server, tls) = (server.clone(), tls.clone());
                thread::spawn(move || server.serve(socket, tls));
            }
        });
        Mock { url, address, shared }
    }
}

impl Mock {
    pub fn start(script: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Self {
        Setup::plain().start(script)
    }

    pub fn answering() -> Self {
        Setup::plain().answering()
    }

    /// Starts a server that runs `slots` measured calls at a time. Each answer has two tokens, `ms`
    /// milliseconds apart.
    pub fn serving_slowly(slots: usize, ms: u64) -> Self {
        let (free, freed) = (Mutex::new(slots), Condvar::new());
        Self::start(move |_, reply| {
            *freed.wait_while(free.lock().unwrap(), |free| *free == 0).unwrap() -= 1;
            reply.begin();
            reply.token("Hi");
            super::pause(ms);
            reply.token(" there");
            reply.finish(json!({ "usage": { "prompt_tokens": 500, "completion_tokens": 2 } }));
            *free.lock().unwrap() += 1;
            freed.notify_one();
        })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.seen.lock().unwrap().clone()
    }

    /// Returns the measured attempts in arrival order.
    pub fn attempts(&self) -> Vec<Request> {
        self.requests().into_iter().filter(Request::is_measured).collect()
    }

    /// Returns whether any load has arrived, measured or not. The pin's probes do not count.
    pub fn got_load(&self) -> bool {
        self.requests().iter().any(|request| !request.id().is_empty())
    }

    /// Drops every connection and stops listening.
    pub fn die(&self) {
        let Some(open) = self.shared.sockets.lock().unwrap().take() else { return };
        // This connection wakes the accept loop, which then sees that the server is dead and exits.
        let _ = TcpStream::connect(self.address);
        open.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.die();
    }
}

impl Shared {
    fn serve(&self, tcp: Arc<TcpStream>, tls: Option<Arc<ServerConfig>>) {
        let _ = tcp.set_nodelay(true);
        let socket = tcp.try_clone().unwrap();
        let socket: Box<dyn Socket> = match tls {
            Some(tls) => Box::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket)),
            None => Box::new(socket),
        };
        let (mut reply, mut idle_since) = (Reply::new(socket, tcp.clone()), Instant::now());
        while reply.keeps_alive
            && let Some(mut request) = reply.next_request()
            && idle_since.elapsed() < self.idle_limit
        {
            let mut seen = self.seen.lock().unwrap();
            request.number =
                seen.last().map_or(0, |last| last.number + usize::from(last.is_measured()));
            seen.push(request.clone());
            drop(seen);
            if !(self.routes)(&request, &mut reply) {
                self.route(&request, &mut reply);
            }
            idle_since = Instant::now();
        }
        let _ = tcp.shutdown(Shutdown::Both);
    }

    fn route(&self, request: &Request, reply: &mut Reply) {
        let is_chat = request.path().ends_with("/v1/chat/completions");
        if request.is_measured() {
            (self.script)(request, reply);
        } else if request.path().ends_with("/v1/models") {
            reply.json(json!({ "data": [{ "id": "tiny" }] }));
        } else if is_chat && request.body["model"] != "tiny" {
            reply.whole("404 Not Found", json!({ "error": { "message": "no such model here" } }));
        } else if is_chat && request.body["stream"] == true {
            reply.answer();
        } else if is_chat {
            reply.json(json!({
                "choices": [{ "message": { "content": "Hi" }, "finish_reason": "length" }],
                "usage": { "prompt_tokens": request.last_message().len(), "completion_tokens": 1 },
            }));
        } else {
            reply.whole("404 Not Found", "");
        }
    }
}

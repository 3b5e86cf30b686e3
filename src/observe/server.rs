//! Serves `/metrics` and the live page from a thread of its own.
//!
//! The Prometheus exporter's own listener cannot tell which port it got, and lets idle connections
//! pile up until the trainer can open no more files. So connections are accepted here, bounded in
//! number and in time, and `hyper` speaks HTTP on each.

use std::convert::Infallible;
use std::io;
use std::net::{self, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::PrometheusHandle;
use miette::Diagnostic;
use thiserror::Error;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::routes::Routes;
use super::settings::Listen;
use crate::run::RunFolder;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9464));
const CONNECTION_LIMIT: usize = 64;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);

/// The largest request line and headers. No request's body is read.
const REQUEST_LIMIT_BYTES: usize = 16 << 10;

/// How long the server outlasts the run if a page is open, so that the page shows how it ended.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(2);

/// How often histograms fold their samples into buckets, which bounds their memory.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The server's thread, which ends and frees the port when this is dropped.
pub(super) struct Server {
    address: Option<SocketAddr>,
    routes: Arc<Routes>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// Starts the thread. With no listener, it only does the histograms' upkeep.
    pub fn start(
        listener: Option<net::TcpListener>,
        series: PrometheusHandle,
    ) -> Result<Self, ListenError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let address = listener.as_ref().map(net::TcpListener::local_addr).transpose()?;
        let is_loopback = address.is_some_and(|address| address.ip().to_canonical().is_loopback());
        let routes = Arc::new(Routes::new(series.clone(), is_loopback));
        if let Some(listener) = listener {
            let _inside = runtime.enter();
            listener.set_nonblocking(true)?;
            runtime.spawn(accept(TcpListener::from_std(listener)?, routes.clone()));
        }
        runtime.spawn(async move {
            loop {
                sleep(UPKEEP_INTERVAL).await;
                series.run_upkeep();
            }
        });
        let (stop, stopped) = oneshot::channel();
        let served = routes.clone();
        let serve = move || {
            _ = runtime.block_on(stopped);
            runtime.block_on(async {
                if served.has_open_page().await {
                    sleep(SHUTDOWN_DELAY).await;
                }
            });
            // Dropping the runtime would wait for a page that is being drawn.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name("metrics".into()).spawn(serve)?;
        Ok(Self { address, routes, thread: Some((stop, thread)) })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Serves this run's page at `/`.
    pub fn show(&self, run: &RunFolder) {
        self.routes.show(run);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

/// Opens the port, unless serving is off. `local_rank` is added to its number, so that each process
/// of a machine has its own.
pub(super) fn bind(
    listen: Option<Listen>,
    local_rank: usize,
) -> Result<Option<net::TcpListener>, ListenError> {
    let (mut address, bind): (_, fn(_) -> _) = match listen {
        Some(Listen::Off) => return Ok(None),
        Some(Listen::At(address)) => (address, net::TcpListener::bind),
        None => (DEFAULT_ADDRESS, bind_or_any_port),
    };
    if address.port() != 0 {
        let port = u16::try_from(usize::from(address.port()) + local_rank);
        let cause = || io::Error::other(format!("there is no port {local_rank} past that one"));
        address.set_port(port.map_err(|_| ListenError::Bind { address, cause: cause() })?);
    }
    bind(address).map(Some).map_err(|cause| ListenError::Bind { address, cause })
}

fn bind_or_any_port(preferred: SocketAddr) -> io::Result<net::TcpListener> {
    net::TcpListener::bind([preferred, SocketAddr::new(preferred.ip(), 0)].as_slice())
}

async fn accept(listener: TcpListener, routes: Arc<Routes>) {
    let slots = Arc::new(Semaphore::new(CONNECTION_LIMIT));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // The process is short of descriptors or memory, and trying at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = timeout(CONNECTION_DEADLINE, answer(stream, routes.clone()));
        tokio::spawn(async move {
            // A scrape that fails is the scraper's to report.
            _ = answer.await;
            drop(slot);
        });
    }
}

/// Answers one request, and closes the connection.
async fn answer(stream: TcpStream, routes: Arc<Routes>) -> hyper::Result<()> {
    let routes = &*routes;
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(routes.respond(request.into_parts().0).await)
    });
    http1::Builder::new()
        .keep_alive(false)
        // A client such as `nc` closes its side once it has sent its request.
        .half_close(true)
        .max_buf_size(REQUEST_LIMIT_BYTES)
        .title_case_headers(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .await
}

#[derive(Debug, Error, Diagnostic)]
pub enum ListenError {
    #[error("cannot serve metrics at {address}: {cause}")]
    #[diagnostic(help("set `metrics.listen` to another address, or to \"off\""))]
    Bind { address: SocketAddr, cause: io::Error },

    #[error("cannot start the thread that serves metrics")]
    Start(#[from] io::Error),
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::*;
    use crate::observe::{Metrics, Scope, Settings};

    fn serve_at(address: &str) -> Result<Metrics, ListenError> {
        let settings: Settings = toml::from_str(&format!("listen = '{address}'")).unwrap();
        Metrics::start(&settings, "a", Scope::default())
    }

    fn get(address: SocketAddr, path: &str) -> String {
        get_as(&address.to_string(), address, path)
    }

    fn get_as(host: &str, address: SocketAddr, path: &str) -> String {
        exchange(address, &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n"))
    }

    fn exchange(address: SocketAddr, request: &str) -> String {
        let mut stream = net::TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(CONNECTION_DEADLINE / 2)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    #[test]
    fn head_gets_only_the_headers_of_get_and_other_methods_get_nothing() {
        let metrics = serve_at("127.0.0.1:0").unwrap();
        let address = metrics.address().unwrap();
        metrics.run().resumed(7);
        let ask = |method| exchange(address, &format!("{method} /metrics HTTP/1.1\r\n\r\n"));
        let head = ask("HEAD");
        assert!(head.starts_with("HTTP/1.1 200 OK\r\n") && head.ends_with("\r\n\r\n"), "{head}");
        for header in [
            "Content-Type: text/plain; version=0.0.4; charset=utf-8",
            &format!("Content-Length: {}", metrics.render().len()),
            "X-Content-Type-Options: nosniff",
            "Cache-Control: no-store",
            "Connection: close",
        ] {
            assert!(head.lines().any(|line| line == header), "{header} is not in\n{head}");
        }
        assert!(ask("POST").starts_with("HTTP/1.1 404"));
    }

    #[test]
    fn a_stalled_scraper_holds_up_neither_others_nor_the_end() {
        let metrics = serve_at("127.0.0.1:0").unwrap();
        let address = metrics.address().unwrap();
        let mut stalled = net::TcpStream::connect(address).unwrap();
        stalled.write_all(b"GET /met").unwrap();

        metrics.run().resumed(7);
        let response = get(address, "/metrics?x=1");
        assert!(response.starts_with("HTTP/1.1 200 OK\r\n"));
        assert!(response.contains("troupe_step{run=\"a\"} 7\n"));
        assert!(get(address, "/").starts_with("HTTP/1.1 404"));
        drop(metrics);
    }

    #[test]
    fn on_loopback_only_loopback_names_are_answered() {
        let metrics = serve_at("127.0.0.1:0").unwrap();
        let folder = tempfile::tempdir().unwrap();
        metrics.show(&RunFolder::new(folder.path()));
        let get = |host, path| get_as(host, metrics.address().unwrap(), path);
        for host in ["LocalHost", "localhost:8080", "127.0.0.1:1", "[::1]", "[::1]:9464"] {
            assert!(get(host, "/").contains("\r\nContent-Security-Policy: default-src 'none'"));
            assert!(get(host, "/metrics").starts_with("HTTP/1.1 200"));
        }
        for host in ["", "example.test", "localhost.example.test:80", "127.0.0.1.example.test"] {
            assert!(get(host, "/").starts_with("HTTP/1.1 403"), "{host}");
            assert!(get(host, "/metrics").starts_with("HTTP/1.1 403"), "{host}");
        }
    }

    #[test]
    fn a_public_listener_is_scraped_by_any_name() {
        let metrics = serve_at("0.0.0.0:0").unwrap();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, metrics.address().unwrap().port()));
        assert!(get_as("gpu01.example.test:9464", address, "/metrics").starts_with("HTTP/1.1 200"));
    }

    #[test]
    fn a_page_that_is_slow_to_draw_holds_up_no_scrape() {
        let series = PrometheusBuilder::new().build_recorder().handle();
        let server = Server::start(net::TcpListener::bind("127.0.0.1:0").ok(), series).unwrap();
        let address = server.address().unwrap();
        let folder = tempfile::tempdir().unwrap();
        server.show(&RunFolder::new(folder.path()));
        let _drawing = server.routes.page.get().unwrap().blocking_lock();
        let view = |_| {
            let mut stream = net::TcpStream::connect(address).unwrap();
            stream.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
            stream
        };
        let _viewers: Vec<_> = (0..CONNECTION_LIMIT + 1).map(view).collect();
        assert!(get(address, "/metrics").starts_with("HTTP/1.1 200"));
    }

    #[test]
    fn a_busy_port_gives_way_unless_the_job_names_it() {
        let neighbour = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let busy = neighbour.local_addr().unwrap();
        assert_ne!(bind_or_any_port(busy).unwrap().local_addr().unwrap(), busy);
        let refusal = serve_at(&busy.to_string()).err().unwrap();
        assert!(refusal.to_string().starts_with(&format!("cannot serve metrics at {busy}")));
    }

    #[test]
    fn off_opens_no_port() {
        assert_eq!(serve_at("off").unwrap().address(), None);
    }
}

//! Serves `/metrics` and the live page from a thread of its own.
//!
//! The exporter's own listener cannot tell which port it got, and lets idle connections pile up
//! until the trainer can open no more files. This one bounds their number and their time.

use std::io;
use std::net::{self, IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::PrometheusHandle;
use miette::Diagnostic;
use thiserror::Error;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::exposition::render;
use super::{Listen, Page};
use crate::run::RunFolder;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9464));
const CONNECTION_LIMIT: usize = 64;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
const REQUEST_LIMIT_BYTES: u64 = 16 << 10;

const FOREIGN_HOST: &str =
    "ask for this as localhost or 127.0.0.1, or set `metrics.listen` to a public address\n";

/// How many of the connections may wait for the page. The rest are kept for scrapers.
const VIEWER_LIMIT: usize = 16;

/// An open page asks again a second after each answer, so one that has not for this long is closed.
const VIEWER_SILENCE: Duration = Duration::from_secs(4);

/// How long the server outlasts the run, if a page is open.
const FAREWELL: Duration = Duration::from_secs(2);

/// How often histograms fold their samples into buckets, which bounds their memory.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The thread, which ends and frees the port when this is dropped.
pub(super) struct Server {
    address: Option<SocketAddr>,
    site: Arc<Site>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Site {
    series: PrometheusHandle,
    is_loopback: bool,
    page: OnceLock<Arc<Mutex<Page>>>,
    viewers: Semaphore,
    last_viewed: Mutex<Option<Instant>>,
}

impl Server {
    /// With no listener, the thread only does the upkeep.
    pub fn start(
        listener: Option<net::TcpListener>,
        series: PrometheusHandle,
    ) -> Result<Self, ListenError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let address = listener.as_ref().map(net::TcpListener::local_addr).transpose()?;
        let site = Arc::new(Site {
            series: series.clone(),
            is_loopback: address.is_some_and(|address| address.ip().to_canonical().is_loopback()),
            page: OnceLock::new(),
            viewers: Semaphore::new(VIEWER_LIMIT),
            last_viewed: Mutex::new(None),
        });
        if let Some(listener) = listener {
            let _inside = runtime.enter();
            listener.set_nonblocking(true)?;
            runtime.spawn(accept(TcpListener::from_std(listener)?, site.clone()));
        }
        runtime.spawn(async move {
            loop {
                sleep(UPKEEP_INTERVAL).await;
                series.run_upkeep();
            }
        });
        let (stop, stopped) = oneshot::channel();
        let served = site.clone();
        let serve = move || {
            _ = runtime.block_on(stopped);
            runtime.block_on(served.show_the_end());
            // Dropping it would wait for a page that is being drawn.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name("metrics".into()).spawn(serve)?;
        Ok(Self { address, site, thread: Some((stop, thread)) })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Serves this run's page at `/`.
    pub fn show(&self, run: &RunFolder) {
        self.site.page.get_or_init(|| Arc::new(Page::live(run.clone()).into()));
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

/// Each process of a machine takes the port after the last one's.
pub(super) fn bind(
    listen: Option<Listen>,
    local_rank: usize,
) -> Result<Option<net::TcpListener>, ListenError> {
    let (mut address, bind): (_, fn(_) -> _) = match listen {
        Some(Listen::Off) => return Ok(None),
        Some(Listen::At(address)) => (address, net::TcpListener::bind),
        None => (DEFAULT_ADDRESS, bind_or_give_way),
    };
    if address.port() != 0 {
        let port = u16::try_from(usize::from(address.port()) + local_rank);
        let cause = || io::Error::other(format!("there is no port {local_rank} past that one"));
        address.set_port(port.map_err(|_| ListenError::Bind { address, cause: cause() })?);
    }
    bind(address).map(Some).map_err(|cause| ListenError::Bind { address, cause })
}

fn bind_or_give_way(preferred: SocketAddr) -> io::Result<net::TcpListener> {
    net::TcpListener::bind([preferred, SocketAddr::new(preferred.ip(), 0)].as_slice())
}

async fn accept(listener: TcpListener, site: Arc<Site>) {
    let places = Arc::new(Semaphore::new(CONNECTION_LIMIT));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // The process is short of descriptors or memory, and trying at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = timeout(CONNECTION_DEADLINE, answer(stream, site.clone()));
        tokio::spawn(async move {
            // A scrape that fails is the scraper's to report.
            _ = answer.await;
            drop(place);
        });
    }
}

async fn answer(mut stream: TcpStream, site: Arc<Site>) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(REQUEST_LIMIT_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    let mut host = None;
    // Closing with headers unread would reset the connection, and lose the response.
    while let Some(header) = lines.next_line().await?.filter(|header| !header.is_empty()) {
        if let Some(value) = header.to_ascii_lowercase().strip_prefix("host:") {
            host = Some(value.trim().to_owned());
        }
    }

    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    // Any web site can point its own name at a loopback address, and so have a browser read what is
    // there. A browser always sends that name. A public listener is known by names of its owner's.
    let is_foreign = site.is_loopback && host.is_some_and(|host| !names_loopback(&host));
    let Response { status, headers, body } = match (method, path, site.page.get()) {
        _ if is_foreign => Response::text("403 Forbidden", FOREIGN_HOST),
        (Some("GET" | "HEAD"), Some("/metrics"), _) => {
            Response::text("200 OK", render(&site.series))
        }
        (Some("GET" | "HEAD"), Some("/"), Some(page)) => site.view(page).await,
        _ => Response::text("404 Not Found", "troupe serves only GET / and GET /metrics\n"),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\n\
         {headers}\r\n\
         Content-Length: {}\r\n\
         X-Content-Type-Options: nosniff\r\n\
         Cache-Control: no-store\r\n\
         Connection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body },
    );
    stream.write_all(response.as_bytes()).await
}

struct Response {
    status: &'static str,
    headers: String,
    body: String,
}

impl Response {
    fn text(status: &'static str, body: impl Into<String>) -> Self {
        let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8".into();
        Self { status, headers, body: body.into() }
    }
}

impl Site {
    async fn view(&self, page: &Arc<Mutex<Page>>) -> Response {
        let Ok(_place) = self.viewers.try_acquire() else {
            return Response::text("503 Service Unavailable", "too many viewers; try again\n");
        };
        // On another thread, since the first rendering of a long run reads all its logs.
        let mut page = page.clone().lock_owned().await;
        let document = match spawn_blocking(move || page.render()).await {
            Ok(Ok(document)) => document,
            Ok(Err(error)) => {
                return Response::text("500 Internal Server Error", error.to_string());
            }
            Err(bug) => return Response::text("500 Internal Server Error", bug.to_string()),
        };
        *self.last_viewed.lock().await = Some(Instant::now());
        let headers = format!(
            "Content-Type: text/html; charset=utf-8\r\n\
             Content-Security-Policy: {}; frame-ancestors 'none'",
            document.policy
        );
        Response { status: "200 OK", headers, body: document.html }
    }

    /// Gives a page that is open the time to fetch how the run ended.
    async fn show_the_end(&self) {
        let last_viewed = *self.last_viewed.lock().await;
        if last_viewed.is_some_and(|time| time.elapsed() < VIEWER_SILENCE) {
            sleep(FAREWELL).await;
        }
    }
}

/// Whether a Host header names this machine. Any port will do, since a tunnel may change it.
fn names_loopback(host: &str) -> bool {
    let split = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let name = split.map_or(host, |(name, _)| name).trim_matches(['[', ']']);
    name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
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
        let mut stream = net::TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(CONNECTION_DEADLINE / 2)).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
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
        let (metrics, folder) = (serve_at("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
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
        let (address, folder) = (server.address().unwrap(), tempfile::tempdir().unwrap());
        server.show(&RunFolder::new(folder.path()));
        let _drawing = server.site.page.get().unwrap().blocking_lock();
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
        assert_ne!(bind_or_give_way(busy).unwrap().local_addr().unwrap(), busy);
        let refusal = serve_at(&busy.to_string()).err().unwrap();
        assert!(refusal.to_string().starts_with(&format!("cannot serve metrics at {busy}")));
    }

    #[test]
    fn off_opens_no_port() {
        assert_eq!(serve_at("off").unwrap().address(), None);
    }
}

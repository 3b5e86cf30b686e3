//! What the server answers to each request: the series at `/metrics`, and the live page at `/`.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hyper::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST,
    HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::request;
use hyper::{Method, Response, StatusCode};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;

use super::exposition::render;
use super::page::{Document, Page};
use crate::run::RunFolder;

const FOREIGN_HOST: &str =
    "ask for this as localhost or 127.0.0.1, or set `metrics.listen` to a public address\n";

/// The most requests that may wait for the page at once. The server's other connections are kept
/// for scrapers.
const VIEWER_LIMIT: usize = 16;

/// An open page asks again a second after each answer, so a page that is silent this long is closed.
const VIEWER_SILENCE: Duration = Duration::from_secs(4);

pub(super) struct Routes {
    series: PrometheusHandle,
    /// Whether the server listens on a loopback address.
    is_loopback: bool,
    /// Unset until there is a run to show. It is locked while it is being drawn.
    pub page: OnceLock<Arc<Mutex<Page>>>,
    viewers: Semaphore,
    last_viewed: Mutex<Option<Instant>>,
}

impl Routes {
    pub fn new(series: PrometheusHandle, is_loopback: bool) -> Self {
        let viewers = Semaphore::new(VIEWER_LIMIT);
        Self { series, is_loopback, page: OnceLock::new(), viewers, last_viewed: Mutex::new(None) }
    }

    /// Serves this run's page at `/`.
    pub fn show(&self, run: &RunFolder) {
        self.page.get_or_init(|| Arc::new(Page::live(run.clone()).into()));
    }

    /// Whether a browser has fetched the page so recently that it will do so again.
    pub async fn has_open_page(&self) -> bool {
        self.last_viewed.lock().await.is_some_and(|time| time.elapsed() < VIEWER_SILENCE)
    }

    /// `hyper` leaves the body out of the response to a HEAD.
    pub async fn respond(&self, request: request::Parts) -> Response<String> {
        // Any web site can point its own name at a loopback address, and so have a browser read
        // what is there. A browser always sends that name, so other names than loopback's are
        // refused. A public listener answers to any name, since its owner chooses those.
        let mut hosts = request.headers.get_all(HOST).iter();
        if self.is_loopback && !hosts.all(|host| host.to_str().is_ok_and(names_loopback)) {
            return text(StatusCode::FORBIDDEN, FOREIGN_HOST);
        }
        match (&request.method, request.uri.path(), self.page.get()) {
            (&Method::GET | &Method::HEAD, "/metrics", _) => {
                text(StatusCode::OK, render(&self.series))
            }
            (&Method::GET | &Method::HEAD, "/", Some(page)) => self.view(page).await,
            _ => text(StatusCode::NOT_FOUND, "troupe serves only GET / and GET /metrics\n"),
        }
    }

    async fn view(&self, page: &Arc<Mutex<Page>>) -> Response<String> {
        let Ok(_slot) = self.viewers.try_acquire() else {
            return text(StatusCode::SERVICE_UNAVAILABLE, "too many viewers; try again\n");
        };
        // The page is drawn on another thread, since its first rendering reads all the run's logs.
        let mut page = page.clone().lock_owned().await;
        let document = match spawn_blocking(move || page.render()).await {
            Ok(Ok(document)) => document,
            Ok(Err(error)) => return text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            Err(bug) => return text(StatusCode::INTERNAL_SERVER_ERROR, bug.to_string()),
        };
        *self.last_viewed.lock().await = Some(Instant::now());
        html(document)
    }
}

/// Whether a Host header names this machine. Any port will do, since a tunnel may change it.
fn names_loopback(host: &str) -> bool {
    let split = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let name = split.map_or(host, |(name, _)| name).trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// Plain text. The `version` is that of Prometheus's format, and other clients ignore it.
fn text(status: StatusCode, body: impl Into<String>) -> Response<String> {
    response(status, "text/plain; version=0.0.4; charset=utf-8", body.into())
}

fn html(Document { html, policy }: Document) -> Response<String> {
    // `frame-ancestors` has effect only in a header, so the page's own policy lacks it.
    let policy = HeaderValue::try_from(format!("{policy}; frame-ancestors 'none'"));
    let mut response = response(StatusCode::OK, "text/html; charset=utf-8", html);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy.expect("a policy is ASCII"));
    response
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, content_type)
        .header(CONTENT_LENGTH, body.len())
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(CACHE_CONTROL, "no-store")
        .header(CONNECTION, "close")
        .body(body)
        .expect("the headers are well formed")
}

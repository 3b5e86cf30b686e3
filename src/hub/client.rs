//! Requests to the hub: the token, proxies, redirects, and waiting for a hub that is busy.

use std::error::Error;
use std::io::{self, Read};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::{Agent, AgentBuilder, Request, Response};
use url::Url;

use super::cache::is_commit;
use super::error::Refusal;
use super::proxy::Proxies;
use super::token::{Credentials, TokenGrant};
use super::variables::Variables;
use crate::console::say;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the hub may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` allows more.
const TIMEOUT_SECONDS: u32 = 30;
const REDIRECT_LIMIT: usize = 8;

/// The waits between retries of a request, for a busy server that does not say how long to wait.
const BACK_OFF_SECONDS: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub counts requests over five minutes, so no wait that it names is longer than this.
const LONGEST_WAIT_SECONDS: u64 = 301;

pub struct Client {
    endpoint: String,
    credentials: Credentials,
    /// The access token. It is looked up at the first request, since renewing it takes a request
    /// too.
    token: OnceLock<Option<String>>,
    direct: Agent,
    proxies: Proxies,
}

/// What the hub says of a file.
pub struct FileMetadata {
    pub commit: String,
    /// A hash of the file's content, which is also its blob's name in the cache.
    pub etag: String,
    pub bytes: Option<u64>,
}

impl Client {
    pub fn new(variables: &Variables) -> Self {
        let seconds = variables.text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|x| x.parse().ok());
        let timeout = Duration::from_secs(TIMEOUT_SECONDS.max(seconds.unwrap_or(0)).into());
        let builder = || {
            AgentBuilder::new()
                .user_agent(concat!("troupe/", env!("CARGO_PKG_VERSION")))
                .timeout_connect(CONNECT_TIMEOUT)
                .timeout_read(timeout)
                .redirects(0)
        };
        let endpoint = variables.text(&["HF_ENDPOINT"]);
        let endpoint = endpoint.as_deref().unwrap_or("https://huggingface.co");
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            credentials: Credentials::read(variables),
            token: OnceLock::new(),
            direct: builder().build(),
            proxies: Proxies::read(variables, builder),
        }
    }

    pub fn url(&self, model: &str, revision: &str, file: &str) -> String {
        let file = Vec::from_iter(file.split('/').map(escaped)).join("/");
        format!("{}/{model}/resolve/{}/{file}", self.endpoint, escaped(revision))
    }

    pub fn describe(&self, url: &str) -> Result<FileMetadata, Refusal> {
        let response = self.request("HEAD", url, 0)?;
        let lacks = |what| Refusal::Network(format!("{} did not name its {what}", self.endpoint));
        let commit = response.header("x-repo-commit").filter(|commit| is_commit(commit));
        let etag = response.header("x-linked-etag").or(response.header("etag"));
        let etag = etag.map(|etag| escaped(etag.trim_start_matches("W/").trim_matches('"')));
        let own_length = response.header("content-length").filter(|_| response.status() == 200);
        Ok(FileMetadata {
            commit: commit.ok_or_else(|| lacks("commit"))?.into(),
            etag: etag.filter(|x| !x.trim_matches('.').is_empty()).ok_or_else(|| lacks("hash"))?,
            bytes: response.header("x-linked-size").or(own_length).and_then(|x| x.parse().ok()),
        })
    }

    /// The file's content from the returned offset on: `from`, or 0 if the server cannot skip.
    pub fn open(&self, url: &str, from: u64) -> Result<(u64, impl Read + use<>), Refusal> {
        let response = self.request("GET", url, from)?;
        let range = response.header("content-range").unwrap_or_default();
        match response.status() {
            200 => Ok((0, response.into_reader())),
            206 if range.starts_with(&format!("bytes {from}-")) => {
                Ok((from, response.into_reader()))
            }
            status => Err(Refusal::Network(format!(
                "it was sent with status {status} and the range `{range}`"
            ))),
        }
    }

    /// Follows redirects by hand, so that the token goes to the hub alone. A HEAD stays on the hub,
    /// since the storage of a large file would not know the commit.
    fn request(&self, method: &str, url: &str, from: u64) -> Result<Response, Refusal> {
        let mut url = Url::parse(url).map_err(|_| Refusal::Endpoint(self.endpoint.clone()))?;
        let hub = url.origin();
        for _ in 0..REDIRECT_LIMIT {
            let is_hub = url.origin() == hub;
            let mut request = self.prepare(method, &url)?.set("accept-encoding", "identity");
            if let Some(token) = self.token().filter(|_| is_hub) {
                request = request.set("authorization", &format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.set("range", &format!("bytes={from}-"));
            }
            let response = self.send(&request, &url)?;
            let location = response.header("location").and_then(|to| url.join(to).ok());
            url = match (response.status(), location) {
                (400.., _) if is_hub => return Err(self.refusal(&response, &url)),
                (400.., _) => return Err(self.failure(&response, &url)),
                (300.., Some(to))
                    if method == "GET" || to.origin() == hub || !response.has("x-repo-commit") =>
                {
                    to
                }
                _ => return Ok(response),
            };
        }
        Err(Refusal::Network(format!("{} redirects without end", self.endpoint)))
    }

    fn prepare(&self, method: &str, url: &Url) -> Result<Request, Refusal> {
        let agent = match self.proxies.for_url(url) {
            Some(proxy) => proxy.agent.as_ref().ok_or(Refusal::Proxy(proxy.variable))?,
            None => &self.direct,
        };
        Ok(agent.request_url(method, url))
    }

    /// Sends `request`, and retries while the server is busy. Returns the last response.
    fn send(&self, request: &Request, url: &Url) -> Result<Response, Refusal> {
        let mut back_off = BACK_OFF_SECONDS.into_iter();
        loop {
            let response = match request.clone().call() {
                Ok(response) | Err(ureq::Error::Status(_, response)) => response,
                // The error's own text may quote a signed address or the token.
                Err(ureq::Error::Transport(error)) => {
                    let cause = error.source().map_or(error.kind().to_string(), |x| x.to_string());
                    let server = self.server(url);
                    return Err(Refusal::Network(format!("cannot reach {server}: {cause}")));
                }
            };
            let is_busy = matches!(response.status(), 408 | 429 | 500 | 502..=504);
            let Some(usual) = back_off.next().filter(|_| is_busy) else { return Ok(response) };
            let seconds = asked_wait_seconds(&response).unwrap_or(usual);
            if seconds > LONGEST_WAIT_SECONDS {
                return Ok(response);
            }
            let failure = self.failure(&response, url);
            say(format_args!("{failure}; trying again in {seconds} s"));
            thread::sleep(Duration::from_secs(seconds));
        }
    }

    fn token(&self) -> Option<&str> {
        let renew = |form: &[(&str, &str)]| -> io::Result<TokenGrant> {
            let url = Url::parse(&format!("{}/oauth/token", self.endpoint));
            let request = self.prepare("POST", &url.map_err(io::Error::other)?);
            let response = request.map_err(io::Error::other)?.send_form(form);
            Ok(serde_json::from_reader(response.map_err(io::Error::other)?.into_reader())?)
        };
        self.token.get_or_init(|| self.credentials.token(renew)).as_deref()
    }

    /// Names the server and any proxy that a request went to, for an error message.
    fn server(&self, url: &Url) -> String {
        let origin = url.origin().ascii_serialization();
        match self.proxies.for_url(url) {
            Some(proxy) => format!("{origin} through the proxy in `{}`", proxy.variable),
            None => origin,
        }
    }

    fn failure(&self, response: &Response, url: &Url) -> Refusal {
        Refusal::Network(format!("{} answered with status {}", self.server(url), response.status()))
    }

    fn refusal(&self, response: &Response, url: &Url) -> Refusal {
        match (response.header("x-error-code"), response.status()) {
            (Some("GatedRepo"), _) => Refusal::Gated,
            (Some("RevisionNotFound"), _) => Refusal::NoRevision,
            (Some("EntryNotFound"), _) => Refusal::NoFile,
            (Some("RepoNotFound"), _) | (_, 401 | 403) => Refusal::NoModel,
            (_, 404) => Refusal::NotFound,
            _ => self.failure(response, url),
        }
    }
}

/// How long the server asks to wait: from `RateLimit: "resolvers";r=0;t=55`, whose `t` is rounded
/// down, or else from `Retry-After`.
fn asked_wait_seconds(response: &Response) -> Option<u64> {
    let limit = response.header("ratelimit").filter(|_| response.status() == 429);
    let reset = limit.and_then(|x| x.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    let reset = reset.and_then(|seconds| seconds.parse::<u64>().ok()?.checked_add(1));
    reset.or_else(|| response.header("retry-after")?.parse().ok())
}

/// Percent-encodes `text` as one segment of a URL's path.
fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

//! A hub on the loopback interface. Like the real one, it keeps weights on another server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};
use tempfile::TempDir;
use troupe::hub::{Hub, Snapshot};
use troupe::model::folder::{FolderError, fetch};

use crate::case::folder;

/// Its one model, which used to be called `old/name`.
pub const MODEL: &str = "some/model";
pub const TOKEN: &str = "hf_token";

pub struct Mock {
    pub home: TempDir,
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// What `main` and `refs/pr/1` name.
    pub commit: String,
    /// Requests whose path ends like this get that status line and those headers.
    pub refusal: Option<(&'static str, &'static str)>,
    /// So many of the next requests, to either server, are told to try again with this header.
    pub busy: (usize, &'static str),
    /// So many of the storage's next answers have a wrong byte.
    pub damaged_answers: usize,
    /// The storage hangs up after so many bytes of any answer.
    pub burst_bytes: Option<usize>,
    /// The storage sends nothing from this offset on.
    pub reach_bytes: Option<usize>,
    pub ignores_ranges: bool,
    pub hub_requests: Vec<Request>,
    pub storage_requests: Vec<Request>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub body: String,
    pub from: usize,
}

/// The status with any headers, and the body.
type Answer = (String, Vec<u8>);

impl Mock {
    pub fn of(case: &str) -> Self {
        let files = fs::read_dir(folder(case).join("model")).unwrap().map(Result::unwrap);
        let files =
            files.map(|x| (x.file_name().into_string().unwrap(), fs::read(x.path()).unwrap()));
        let state = State { files: files.collect(), commit: "a".repeat(40), ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let storage = serve(state.clone(), State::storage);
        let endpoint = serve(state.clone(), move |state, request| state.hub(request, &storage));
        Self { home: TempDir::new().unwrap(), endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn client(&self, more: &[(&str, &str)]) -> Hub {
        let home = self.home.path().to_str().unwrap();
        let usual = [("HF_HOME", home), ("HF_ENDPOINT", &self.endpoint), ("HF_TOKEN", TOKEN)];
        Hub::from_variables(|name| {
            more.iter().chain(&usual).find(|x| x.0 == name).map(|x| x.1.into())
        })
    }

    pub fn fetch(&self) -> Result<Snapshot, FolderError> {
        fetch(&self.client(&[]), MODEL, "main")
    }
}

impl State {
    fn hub(&mut self, request: Request, storage: &str) -> Answer {
        self.hub_requests.push(request.clone());
        let bare = |head: &str| (format!("{head}\r\ncontent-length: 0"), Vec::new());
        if let Some((_, head)) = self.refusal.filter(|(end, _)| request.path.ends_with(end)) {
            return bare(&format!("{head}\r\nretry-after: 0"));
        } else if request.path == "/oauth/token" {
            let grant =
                r#"{"access_token": "renewed", "refresh_token": "next", "expires_in": 86400}"#;
            return ("200 OK".into(), grant.into());
        } else if let Some(rest) = request.path.strip_prefix("/old/name") {
            return bare(&format!("307 Moved\r\nlocation: /{MODEL}{rest}"));
        }
        let Some(rest) = request.path.strip_prefix(&format!("/{MODEL}/resolve/")) else {
            return bare("401 No\r\nx-error-code: RepoNotFound");
        };
        let (revision, name) = rest.split_once('/').unwrap();
        if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
            return bare("404 No\r\nx-error-code: RevisionNotFound");
        }
        let Some(body) = self.files.get(name) else {
            return bare("404 No\r\nx-error-code: EntryNotFound");
        };
        let (commit, etag, size) = (&self.commit, etag(name, body), body.len());
        if name.ends_with(".safetensors") {
            let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}");
            let location = format!("location: {storage}/{name}");
            return bare(&format!(
                "302 Found\r\nx-repo-commit: {commit}\r\n{linked}\r\n{location}"
            ));
        }
        let headers = format!("x-repo-commit: {commit}\r\netag: W/\"{etag}\"");
        (format!("200 OK\r\n{headers}\r\ncontent-length: {size}"), body.clone())
    }

    fn storage(&mut self, request: Request) -> Answer {
        self.storage_requests.push(request.clone());
        let body = &self.files[&request.path[1..]];
        let (from, size) = (if self.ignores_ranges { 0 } else { request.from }, body.len());
        let status = match from {
            0 => "200 OK".into(),
            _ => format!("206 Part\r\ncontent-range: bytes {from}-{}/{size}", size - 1),
        };
        let end =
            size.min(from + self.burst_bytes.unwrap_or(size)).min(self.reach_bytes.unwrap_or(size));
        let mut sent = body[from..end].to_vec();
        if self.damaged_answers > 0 {
            self.damaged_answers -= 1;
            *sent.last_mut().unwrap() ^= 1;
        }
        (format!("{status}\r\ncontent-length: {}", size - from), sent)
    }
}

/// SHA-256 for a large file, and Git's hash for the rest.
pub fn etag(name: &str, body: &[u8]) -> String {
    let hash = match name.ends_with(".safetensors") {
        true => digest(&SHA256, body),
        false => digest(&SHA1, &[format!("blob {}\0", body.len()).as_bytes(), body].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Starts a server, and returns its address.
fn serve(
    state: Arc<Mutex<State>>,
    answer: impl Fn(&mut State, Request) -> Answer + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let mut reader = BufReader::new(&stream);
            let lines = reader.by_ref().lines().map(Result::unwrap);
            let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let words = Vec::from_iter(lines[0].split(' '));
            let header = |start| lines.iter().find_map(|line| line.strip_prefix(start));
            let length = header("Content-Length: ").map_or(0, |x| x.parse().unwrap());
            let range = header("range: bytes=");
            // A request to a proxy names the whole URL, and then this server stands in for both.
            let path = words[1].strip_prefix("http://").map(|x| &x[x.find('/').unwrap()..]);
            let request = Request {
                method: words[0].into(),
                path: path.unwrap_or(words[1]).into(),
                token: header("authorization: Bearer ").map(String::from),
                body: std::io::read_to_string(reader.take(length)).unwrap(),
                from: range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
            };
            let mut state = state.lock().unwrap();
            let (head, body) = match &mut state.busy {
                (count @ 1.., header) => {
                    *count -= 1;
                    (format!("429 Busy\r\n{header}\r\ncontent-length: 0"), Vec::new())
                }
                _ => answer(&mut state, request),
            };
            let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n");
            _ = stream.write_all(
                &[head.as_bytes(), if words[0] == "HEAD" { &[] } else { &body }].concat(),
            );
        }
    });
    address
}

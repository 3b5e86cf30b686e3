//! Fetching models, from a mock of the hub.

use std::io::Read;
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use troupe::hub::Snapshot;
use troupe::model::folder::{ModelFolder, WeightInit, fetch};

use crate::case::assert_says;
use crate::mock::{MODEL, Mock, TOKEN, etag};

const WEIGHTS: &str = "model.safetensors";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

#[track_caller]
fn assert_whole(mock: &Mock, snapshot: &Snapshot) {
    let files = &mock.state().files;
    assert_eq!(fs::read_dir(&snapshot.folder).unwrap().count(), files.len());
    for (name, bytes) in files {
        assert!(fs::read(snapshot.folder.join(name)).unwrap() == *bytes, "{name}");
    }
}

#[test]
fn a_sharded_model_arrives_once_in_the_shared_layout() {
    let mock = Mock::of("llama3");
    mock.state().files.insert("chat_template.jinja".into(), "{{ messages }}".into());
    let snapshot = mock.fetch().unwrap();
    assert_whole(&mock, &snapshot);
    let model = mock.home.path().join("hub/models--some--model");
    assert_eq!(snapshot.folder, model.join("snapshots").join(&mock.state().commit));
    assert_eq!(fs::read_to_string(model.join("refs/main")).unwrap(), snapshot.commit);
    #[cfg(unix)]
    assert!(fs::read_link(snapshot.folder.join("config.json")).unwrap().starts_with("../../blobs"));

    mock.state().hub_requests.clear();
    assert_eq!(fetch(&mock.client(&[]), MODEL, &snapshot.commit).unwrap(), snapshot);
    assert_eq!(mock.state().hub_requests.len(), 0, "a cached commit needs no network");
    assert_eq!(mock.fetch().unwrap(), snapshot);
    assert_eq!(mock.state().hub_requests.len(), 1, "a branch may have moved");
}

#[test]
fn a_branch_that_moved_brings_only_the_files_that_changed() {
    let mock = Mock::of("mistral");
    mock.fetch().unwrap();
    mock.state().commit = "b".repeat(40);
    mock.state().files.insert("tokenizer.json".into(), "{}".into());
    let snapshot = mock.fetch().unwrap();
    assert_whole(&mock, &snapshot);
    assert_eq!((snapshot.commit, mock.state().storage_requests.len()), ("b".repeat(40), 1));
}

#[test]
fn a_renamed_model_and_a_revision_with_slashes_are_found() {
    let mock = Mock::of("mistral");
    let snapshot = fetch(&mock.client(&[]), "old/name", "refs/pr/1").unwrap();
    assert_whole(&mock, &snapshot);
    assert_eq!(fetch(&mock.client(&[OFFLINE]), "old/name", "refs/pr/1").unwrap(), snapshot);
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let mock = Mock::of("mistral");
    fs::write(mock.home.path().join("token"), format!("{TOKEN}\n")).unwrap();
    fetch(&mock.client(&[("HF_TOKEN", "")]), "old/name", "main").unwrap();
    let state = mock.state();
    assert!(state.hub_requests.iter().all(|request| request.token.as_deref() == Some(TOKEN)));
    assert_eq!(Vec::from_iter(state.storage_requests.iter().map(|x| x.token.is_some())), [false]);
}

#[test]
fn weights_stay_on_the_hub_if_they_are_not_wanted_or_cannot_be_used() {
    let mock = Mock::of("mistral");
    mock.state().files.insert("config.json".into(), r#"{"model_type": "mamba"}"#.into());
    mock.client(&[]).snapshot(MODEL, "main").unwrap();
    assert_says(mock.fetch(), &["mamba", "`llama`"]);
    assert!(mock.state().storage_requests.is_empty());
}

#[test]
fn a_download_carries_on_from_where_it_broke_off() {
    let mock = Mock::of("mistral");
    mock.state().burst_bytes = Some(6000);
    mock.state().reach_bytes = Some(8000);
    assert_says(mock.fetch(), &[WEIGHTS, "broke off", "carries on"]);
    assert_says(fetch(&mock.client(&[OFFLINE]), MODEL, &mock.state().commit), &[WEIGHTS]);

    mock.state().reach_bytes = None;
    assert_whole(&mock, &mock.fetch().unwrap());
    let offsets = Vec::from_iter(mock.state().storage_requests.iter().map(|x| x.from));
    assert_eq!(offsets[..5], [0, 6000, 8000, 8000, 14000]);
}

#[test]
fn a_server_that_cannot_skip_sends_the_file_afresh() {
    let mock = Mock::of("mistral");
    mock.state().ignores_ranges = true;
    mock.state().reach_bytes = Some(8000);
    assert_says(mock.fetch(), &["broke off"]);
    mock.state().reach_bytes = None;
    assert_whole(&mock, &mock.fetch().unwrap());
}

#[test]
fn jobs_that_start_together_share_one_download() {
    let mock = Mock::of("mistral");
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| assert_whole(&mock, &mock.fetch().unwrap())))
    });
    assert_eq!(mock.state().storage_requests.len(), 1);
}

#[test]
fn the_cache_serves_when_the_hub_does_not() {
    let mock = Mock::of("llama3");
    assert_says(fetch(&mock.client(&[OFFLINE]), MODEL, "main"), &["HF_HUB_OFFLINE"]);
    assert!(mock.state().hub_requests.is_empty());
    let snapshot = mock.fetch().unwrap();
    // Python's client leaves no note of the files that it never asked for.
    fs::remove_dir_all(snapshot.folder.join("../../.no_exist")).unwrap();
    mock.state().refusal = Some(("", "503 Down"));
    for revision in ["main", &snapshot.commit] {
        assert_eq!(fetch(&mock.client(&[]), MODEL, revision).unwrap(), snapshot);
        assert_eq!(fetch(&mock.client(&[OFFLINE]), MODEL, revision).unwrap(), snapshot);
    }
}

#[test]
fn a_failure_is_not_taken_for_a_file_that_the_model_lacks() {
    let mock = Mock::of("mistral");
    mock.state().files.insert("chat_template.jinja".into(), "{{ messages }}".into());
    mock.state().refusal = Some((".jinja", "500 Broken"));
    assert_says(mock.fetch(), &["chat_template.jinja", "500"]);
    mock.state().refusal = None;
    assert_whole(&mock, &mock.fetch().unwrap());
}

#[test]
fn each_refusal_says_what_to_do() {
    let mock = Mock::of("mistral");
    let fetch = |name, revision| fetch(&mock.client(&[]), name, revision);
    assert_says(fetch("no/such", "main"), &["`no/such`", "private", "HF_TOKEN"]);
    assert_says(fetch(MODEL, "v9"), &["`v9`", "no such revision"]);
    assert_says(fetch(MODEL, "../main"), &["model.revision"]);
    for name in ["", "./model", "/models/llama", "a/b/c", "https://example.org/a"] {
        assert_says(fetch(name, "main"), &["model.path"]);
    }
    for (head, words) in [
        ("403 No\r\nx-error-code: GatedRepo", ["gated", "accept its terms"]),
        ("404 No", ["no such model", "check the name"]),
        ("404 No\r\nx-error-code: EntryNotFound", ["no config.json", "GGUF"]),
        ("429 Busy", ["429", "HF_ENDPOINT"]),
        ("200 OK", ["commit", "HF_ENDPOINT"]),
        ("307 Moved\r\nlocation: /config.json", ["redirects", "HF_ENDPOINT"]),
    ] {
        mock.state().refusal = Some(("", head));
        assert_says(mock.fetch(), &words);
    }

    mock.state().refusal = None;
    mock.state().files.remove(WEIGHTS);
    assert_says(mock.fetch(), &["no model.safetensors", "random"]);
    mock.state().files.insert("pytorch_model.bin".into(), "pickle".into());
    assert_says(mock.fetch(), &["pickle", "from_pretrained(\"some/model\")"]);
    assert!(
        !mock.state().hub_requests.iter().any(|x| x.method == "GET" && x.path.ends_with(".bin"))
    );
}

#[test]
fn a_template_in_a_folder_of_its_own_reaches_the_output() {
    const TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
    let mock = Mock::of("mistral");
    mock.state().files.insert(TEMPLATE.into(), "{{ tools }}".into());
    let model = ModelFolder::open(&mock.fetch().unwrap().folder, WeightInit::Pretrained).unwrap();
    let out = mock.home.path().join("out");
    model.write_companions(&out).unwrap();
    assert_eq!(fs::read_to_string(out.join(TEMPLATE)).unwrap(), "{{ tools }}");
}

#[test]
fn a_lone_file_is_asked_for_only_if_the_cache_lacks_it() {
    let mock = Mock::of("mistral");
    let path = mock.client(&[]).file(MODEL, "config.json").unwrap();
    mock.state().hub_requests.clear();
    assert_eq!(mock.client(&[]).file(MODEL, "config.json").unwrap(), path);
    assert!(mock.state().hub_requests.is_empty());
}

#[test]
fn a_busy_hub_is_asked_again_after_the_wait_that_it_names() {
    for busy in [(5, "retry-after: 0"), (1, "ratelimit: \"resolvers\";r=0;t=0")] {
        let mock = Mock::of("mistral");
        mock.state().busy = busy;
        assert_whole(&mock, &mock.fetch().unwrap());
    }
    let mock = Mock::of("mistral");
    mock.state().busy = (1, "retry-after: 86400");
    assert_says(mock.fetch(), &["429"]);
}

#[test]
fn a_hub_that_stays_busy_is_no_fault_of_the_job() {
    let mock = Mock::of("mistral");
    let home = mock.home.path();
    fs::write(home.join("data.txt"), "text").unwrap();
    let status = |model: &str| {
        let job = format!(
            "model.{model}\ndata = {{ train = 'data.txt' }}\n\
             train = {{ steps = 1, batch_size = 1 }}\noptimizer.lr = 0.1"
        );
        fs::write(home.join("job.toml"), job).unwrap();
        let binary = std::env::var("TROUPE_BINARY");
        let mut troupe = Command::new(binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_troupe")));
        troupe.env_clear().env("HF_HOME", home).env("HF_ENDPOINT", &mock.endpoint);
        troupe.arg("plan").arg(home.join("job.toml")).output().unwrap().status.code()
    };
    assert_eq!(status("hub = 'no/such'"), Some(2));
    mock.state().refusal = Some(("", "429 Busy"));
    assert_eq!(status("hub = 'some/model'"), Some(1));
}

#[test]
fn a_file_enters_the_cache_only_with_the_hash_that_the_hub_lists() {
    let mock = Mock::of("mistral");
    let blobs = mock.home.path().join("hub/models--some--model/blobs");
    mock.state().damaged_answers = 2;
    assert_says(mock.fetch(), &[WEIGHTS, "hash"]);
    assert_eq!(fs::read_dir(&blobs).unwrap().count(), 1, "only the config is there");

    let hash = etag(WEIGHTS, &mock.state().files[WEIGHTS]);
    for leftover in ["incomplete", "partial.incomplete"] {
        fs::write(blobs.join(format!("{hash}.{leftover}")), "not the file's start").unwrap();
    }
    assert_whole(&mock, &mock.fetch().unwrap());
}

#[test]
fn jobs_that_all_get_the_lock_still_publish_the_right_file() {
    let mock = Mock::of("mistral");
    mock.state().burst_bytes = Some(500);
    // Caches that share their models but not their locks are like a file system without locks.
    let model = mock.home.path().join("model");
    fs::create_dir(&model).unwrap();
    thread::scope(|scope| {
        for job in 0..4 {
            let cache = mock.home.path().join(job.to_string());
            fs::create_dir(&cache).unwrap();
            std::os::unix::fs::symlink(&model, cache.join("models--some--model")).unwrap();
            let hub = mock.client(&[("HF_HUB_CACHE", cache.to_str().unwrap())]);
            scope.spawn(move || fetch(&hub, MODEL, "main").unwrap());
        }
    });
    let cache = mock.home.path().join("0");
    let hub = mock.client(&[("HF_HUB_CACHE", cache.to_str().unwrap()), OFFLINE]);
    assert_whole(&mock, &fetch(&hub, MODEL, "main").unwrap());
}

#[test]
fn each_request_takes_the_proxy_that_its_address_calls_for() {
    let mock = Mock::of("mistral");
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let [http, socks] = ["http", "socks5h"].map(|scheme| format!("{scheme}://me:secret@{closed}"));
    let fetch = |variables: &[(&str, &str)]| {
        _ = fs::remove_dir_all(mock.home.path().join("hub"));
        mock.client(variables).file(MODEL, "config.json")
    };
    fetch(&[("HTTPS_PROXY", &http)]).unwrap();
    fetch(&[("ALL_PROXY", &socks), ("NO_PROXY", "example.org, 127.0.0.1")]).unwrap();
    let endpoint = format!("http://{closed}");
    fetch(&[("HF_ENDPOINT", &endpoint), ("http_proxy", &mock.endpoint), ("ALL_PROXY", &socks)])
        .unwrap();
    for (variable, address) in
        [("HTTP_PROXY", &*http), ("ALL_PROXY", &socks), ("all_proxy", "x://y")]
    {
        let outcome = fetch(&[(variable, address)]);
        assert!(!format!("{outcome:?}").contains("secret"));
        assert_says(outcome, &[variable, "proxy"]);
    }
}

#[test]
fn the_variables_are_read_as_pythons_client_reads_them() {
    let mock = Mock::of("mistral");
    let home = mock.home.path();
    fs::write(home.join("mine"), "from_the_path\n").unwrap();
    fs::write(home.join("stored_tokens"), "[oauth-work]\nhf_token = from_the_profile\n").unwrap();
    let token = |variables: &[(&str, &str)]| {
        let user = [("HOME", home.to_str().unwrap())];
        mock.client(&[variables, &user].concat()).snapshot(MODEL, "main").unwrap();
        mock.state().hub_requests.pop().unwrap().token
    };
    let unset = ("HF_TOKEN", "");
    assert_eq!(token(&[unset]), None);
    assert_eq!(token(&[unset, ("HF_TOKEN_PATH", "~/mine")]).unwrap(), "from_the_path");
    assert_eq!(token(&[unset, ("HUGGING_FACE_HUB_TOKEN", "older")]).unwrap(), "older");
    assert_eq!(token(&[("HF_PROFILE", "work")]).unwrap(), "from_the_profile");
    assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);

    let elsewhere = mock.client(&[("HUGGINGFACE_HUB_CACHE", "$HF_HOME/other")]);
    assert!(elsewhere.file(MODEL, "config.json").unwrap().starts_with(home.join("other")));
    let offline = mock.client(&[("TRANSFORMERS_OFFLINE", "1")]);
    assert_says(fetch(&offline, MODEL, "main"), &["TRANSFORMERS_OFFLINE"]);
}

#[test]
fn an_expired_login_is_renewed_once_and_stored_for_other_clients() {
    let mock = Mock::of("mistral");
    let [active, stored] = ["token", "stored_tokens"].map(|name| mock.home.path().join(name));
    fs::write(&active, "expired").unwrap();
    let login = "[oauth-me]\nhf_token = expired\nrefresh_token = first\nexpires_at = 5\n";
    fs::write(&stored, format!("{login}[Other]\nhf_token = a#b\n")).unwrap();
    for _ in 0..2 {
        mock.client(&[("HF_TOKEN", "")]).snapshot(MODEL, "main").unwrap();
    }
    let state = mock.state();
    let (renewal, rest) = state.hub_requests.split_first().unwrap();
    assert!(renewal.body.starts_with("grant_type=refresh_token&refresh_token=first&client_id="));
    assert!(rest.iter().all(|request| request.token.as_deref() == Some("renewed")));
    assert_eq!(fs::read_to_string(active).unwrap(), "renewed");
    let stored = fs::read_to_string(stored).unwrap();
    assert!(stored.contains("refresh_token=next") && stored.contains("[Other]\nhf_token=a#b"));
}

#[test]
fn an_https_endpoint_is_greeted_in_tls() {
    const HANDSHAKE: u8 = 0x16;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    let (sender, first_byte) = mpsc::channel();
    thread::spawn(move || {
        let (mut stream, mut byte) = (listener.accept().unwrap().0, [0]);
        stream.read_exact(&mut byte).unwrap();
        sender.send(byte).unwrap();
    });
    let mock = Mock::of("mistral");
    let fetched = fetch(&mock.client(&[("HF_ENDPOINT", &endpoint)]), MODEL, "main");
    assert_says(fetched, &["cannot reach", &endpoint]);
    assert_eq!(first_byte.try_recv(), Ok([HANDSHAKE]));
}

//! What the command makes of a busy or faulty hub, and of the variables of Python's client.

use std::fs;
use std::net::TcpListener;

use crate::case::copy;
use crate::mock::{Mock, etag};
use crate::project::Finished;

const WEIGHTS: &str = "model.safetensors";

/// Takes a step with the mock's model, with no variables but the mock's and these.
fn train(mock: &Mock, variables: &[(&str, &str)]) -> Finished {
    let project = copy("mistral");
    let job = project.read("job.toml").replace("path = \"model\"", "hub = 'some/model'");
    project.write("job.toml", job);
    let mut command = project.command("train job.toml --out run", &["train.steps=1"]);
    command.env_clear().envs(["HOME", "HF_HOME"].map(|name| (name, mock.home.path())));
    command.env("HF_ENDPOINT", &mock.endpoint).envs(variables.iter().copied());
    command.output().unwrap().into()
}

#[track_caller]
fn assert_trains(mock: &Mock, variables: &[(&str, &str)]) {
    let Finished { status, stderr, .. } = train(mock, variables);
    assert_eq!(status, Some(0), "{stderr}");
}

/// The weights in the cache, if they have entered it.
fn cached_weights(mock: &Mock) -> Option<Vec<u8>> {
    let hash = etag(WEIGHTS, &mock.state().files[WEIGHTS]);
    fs::read(mock.home.path().join("hub/models--some--model/blobs").join(hash)).ok()
}

fn closed_proxy(scheme: &str) -> String {
    format!("{scheme}://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn one_busy_answer_does_not_end_the_command() {
    let mock = Mock::of("mistral");
    mock.state().busy = (1, "retry-after: 0");
    assert_trains(&mock, &[]);
}

#[test]
fn damaged_weights_are_neither_cached_nor_trained() {
    let mock = Mock::of("mistral");
    mock.state().damaged_answers = 2;
    let failed = train(&mock, &[]);
    assert!(cached_weights(&mock).is_none(), "the damaged file is in the cache");
    assert!(failed.status != Some(0) && failed.stderr.contains("hash"), "{}", failed.stderr);
}

#[test]
fn bytes_that_another_process_left_do_not_enter_the_cache() {
    let mock = Mock::of("mistral");
    let whole = mock.state().files[WEIGHTS].clone();
    let blobs = mock.home.path().join("hub/models--some--model/blobs");
    fs::create_dir_all(&blobs).unwrap();
    // Two processes that append to one file each write its start.
    let mixed = [&whole[..6000], &whole[..6000]].concat();
    fs::write(blobs.join(format!("{}.incomplete", etag(WEIGHTS, &whole))), mixed).unwrap();
    let finished = train(&mock, &[]);
    assert!(cached_weights(&mock) == Some(whole), "{}", finished.stderr);
}

#[test]
fn a_hub_that_no_proxy_exempts_is_reached_directly() {
    let variables = [("HTTP_PROXY", &*closed_proxy("http")), ("NO_PROXY", "127.0.0.1")];
    assert_trains(&Mock::of("mistral"), &variables);
}

#[test]
fn a_socks_proxy_that_cannot_be_reached_is_named() {
    let failed = train(&Mock::of("mistral"), &[("ALL_PROXY", &closed_proxy("socks5"))]);
    assert!(failed.stderr.contains("ALL_PROXY"), "{}", failed.stderr);
}

#[test]
fn each_variable_that_chooses_a_token_is_followed() {
    let token = |variable| {
        let mock = Mock::of("mistral");
        let profile = "[oauth-work]\nhf_token = profile\n";
        for (file, text) in [("token", "usual"), ("mine", "path"), ("stored_tokens", profile)] {
            fs::write(mock.home.path().join(file), text).unwrap();
        }
        assert_trains(&mock, &[variable]);
        mock.state().hub_requests.pop().unwrap().token.unwrap_or_default()
    };
    let variables = [
        ("HF_TOKEN_PATH", "~/mine"),
        ("HUGGING_FACE_HUB_TOKEN", "older"),
        ("HF_PROFILE", "work"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
    ];
    assert_eq!(variables.map(token), ["path", "older", "profile", ""]);
}

#[test]
fn the_older_name_of_the_caches_variable_is_followed() {
    let mock = Mock::of("mistral");
    assert_trains(&mock, &[("HUGGINGFACE_HUB_CACHE", "~/other")]);
    assert!(mock.home.path().join("other/models--some--model").exists());
}

#[test]
fn transformers_offline_keeps_the_command_off_the_network() {
    let mock = Mock::of("mistral");
    let failed = train(&mock, &[("TRANSFORMERS_OFFLINE", "1")]);
    assert_eq!(mock.state().hub_requests.len(), 0);
    assert!(failed.stderr.contains("TRANSFORMERS_OFFLINE"), "{}", failed.stderr);
}

#[test]
fn an_expired_login_is_renewed_before_the_download() {
    let mock = Mock::of("mistral");
    let login = "[oauth-me]\nhf_token = expired\nrefresh_token = first\nexpires_at = 5\n";
    fs::write(mock.home.path().join("token"), "expired").unwrap();
    fs::write(mock.home.path().join("stored_tokens"), login).unwrap();
    assert_trains(&mock, &[]);
    assert_eq!(mock.state().hub_requests.pop().unwrap().token.unwrap(), "renewed");
}

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc::{self, Receiver},
    thread,
};

use crate::testing::registry::Notes;
use fs_err as fs;
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};

use super::*;

const BYTES: &str = "0123456789";
const WHOLE: &str = "200 -\r\ncontent-length: 10\r\n\r\n0123456789";
const CUT: &str = "200 -\r\ncontent-length: 10\r\n\r\n0123";
const REST: &str = "206 -\r\ncontent-range: bytes 4-9/10\r\ncontent-length: 6\r\n\r\n456789";

fn client<'a>() -> Client<'a> {
    Client::new(&Settings::default())
}

fn read_head(stream: impl Read) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

/// Gives each answer once, and reports each request's headers that bear on it.
fn serve(answers: &[&str]) -> (Url, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = Url::new(&format!("http://{}/file", listener.local_addr().unwrap()));
    let answers: Vec<_> =
        answers.iter().map(|it| it.replacen("\r\n", "\r\nconnection: close\r\n", 1)).collect();
    let (log, requests) = mpsc::channel();
    thread::spawn(move || {
        for (answer, mut stream) in answers.iter().zip(listener.incoming().flatten()) {
            let mut head = read_head(&stream);
            head.retain(|line| line.contains("range: ") || line.starts_with("authorization"));
            head.sort();
            log.send(head.join(", ")).unwrap();
            stream.write_all(format!("HTTP/1.1 {answer}").as_bytes()).unwrap();
        }
    });
    (url, requests)
}

/// The requests that it takes to get [`BYTES`], given their digest and a `start` on disk, or not.
fn requests_to_save(start: Option<&str>, answers: &[&str]) -> Vec<String> {
    let ((url, requests), folder) = (serve(answers), tempfile::tempdir().unwrap());
    let (path, sha256) = (folder.path().join("file"), Sha256Digest::of(BYTES));
    fs::write(&path, start.unwrap_or("left over")).unwrap();
    let download = match start {
        Some(_) => client().resume(&url, &path, 10, sha256, |_, _| {}),
        None => client().download(&url, &path, 10, drop),
    };
    assert_eq!(download.unwrap(), Download::Saved { size: 10, sha256 });
    assert_eq!(fs::read_to_string(path).unwrap(), BYTES);
    requests.try_iter().collect()
}

#[test]
fn a_pinned_file_goes_on_from_where_it_broke_off() {
    assert_eq!(requests_to_save(Some(""), &[CUT, REST]), ["", "range: bytes=4-"]);
    assert_eq!(requests_to_save(Some("0123"), &[REST]), ["range: bytes=4-"]);
    assert_eq!(requests_to_save(Some(BYTES), &[]), [""; 0]);
}

#[test]
fn a_bad_start_or_range_makes_it_start_again() {
    assert_eq!(requests_to_save(Some("0123"), &[WHOLE]), ["range: bytes=4-"]);
    assert_eq!(requests_to_save(Some("oops"), &[REST, WHOLE]), ["range: bytes=4-", ""]);
    assert_eq!(requests_to_save(Some("01"), &[REST, WHOLE]), ["range: bytes=2-", ""]);
    let too_far = "416 -\r\ncontent-length: 0\r\n\r\n";
    assert_eq!(requests_to_save(Some("far too long"), &[too_far, WHOLE]), ["range: bytes=12-", ""]);
}

#[test]
fn tries_that_gain_ground_are_not_counted() {
    let piece = |at| {
        let rest = 10 - at;
        format!("206 -\r\ncontent-range: bytes {at}-9/10\r\ncontent-length: {rest}\r\n\r\n{at}")
    };
    let pieces: Vec<_> = (1..10).map(piece).collect();
    let pieces: Vec<_> = pieces.iter().map(String::as_str).collect();
    assert_eq!(requests_to_save(Some("0"), &pieces).len(), 9);
}

#[test]
fn a_file_with_no_digest_is_resumed_only_if_the_server_names_its_version() {
    assert_eq!(requests_to_save(None, &[CUT, WHOLE]), ["", ""]);
    let named = CUT.replacen("\r\n", "\r\netag: \"a\"\r\n", 1);
    assert_eq!(requests_to_save(None, &[&named, REST]), ["", "if-range: \"a\", range: bytes=4-"]);
}

/// The outcome of a download, and the seconds by which it moved the client's pretended clock.
fn paced(client: &Client, url: &Url) -> (Result<Download>, u64) {
    let (file, start) = (tempfile::NamedTempFile::new().unwrap(), client.pacer.clock.now());
    let download = client.download(url, file.path(), 10, drop);
    (download, (client.pacer.clock.now() - start).as_secs())
}

fn refusal(status: u16, retry_after: Option<u32>) -> String {
    let header = retry_after.map(|seconds| format!("retry-after: {seconds}\r\n"));
    format!("{status} -\r\n{}content-length: 0\r\n\r\n", header.unwrap_or_default())
}

#[test]
fn a_rate_limit_is_waited_out() {
    for (refusal, times, expected) in [
        (refusal(429, Some(45)), 5, 225),
        (refusal(503, Some(45)), 1, 45),
        (refusal(429, None), 6, 122),
    ] {
        let (url, _requests) = serve(&[vec![refusal.as_str(); times], vec![WHOLE]].concat());
        let (download, waited) = paced(&client(), &url);
        assert_eq!(
            download.unwrap(),
            Download::Saved { size: 10, sha256: Sha256Digest::of(BYTES) }
        );
        assert_eq!(waited, expected, "{refusal}");
    }
}

#[test]
fn a_limit_that_would_last_too_long_fails_at_once() {
    let (url, _requests) = serve(&[&refusal(429, Some(21_600)), WHOLE]);
    let (download, waited) = paced(&client(), &url);
    let expected = format!(
        "cannot download {url} within 300 s: the server limits requests, and asks to wait 21600 s \
         (http status: 429)"
    );
    assert_eq!((download.unwrap_err().to_string(), waited), (expected, 0));
}

#[test]
fn a_limit_holds_every_request_to_that_server_and_no_other() {
    let ([(limited, _first), (other, _second)], notes) =
        ([(); 2].map(|()| serve(&[WHOLE, WHOLE])), Notes::default());
    let client = client().reporting_to(&notes);
    for seconds in [30, 40, 10] {
        client.pacer.hold(&limited.join(&seconds.to_string()), Duration::from_secs(seconds));
    }
    let waits = [&other, &limited, &limited].map(|url| {
        let (download, waited) = paced(&client, url);
        download.map(|_| waited).unwrap()
    });
    assert_eq!(waits, [0, 40, 0]);
    let notes = notes.0.lock().unwrap();
    assert!(matches!(&notes[..], [only] if only.ends_with(" limits requests; waiting 30 s")));
}

#[test]
fn a_password_is_decoded_sent_and_never_shown() {
    let (url, requests) = serve(&["401 -\r\ncontent-length: 0\r\n\r\n"]);
    let url = Url::new(&url.to_string().replace("//", "//me:se%2Fcret@"));
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = client().download(&url, file.path(), 10, drop).unwrap_err().to_string();
    assert!(error.contains("401\nhint: give the mirror as") && !error.contains("cret"), "{error}");
    let expected = format!("authorization: Basic {}", BASE64_STANDARD.encode("me:se/cret"));
    assert_eq!(requests.recv().unwrap(), expected);
}

#[test]
fn a_full_disk_is_not_blamed_on_the_mirror() {
    let (url, requests) = serve(&[WHOLE, WHOLE]);
    let error = client().download(&url, Path::new("/dev/full"), 10, drop).unwrap_err();
    let error = with_hint(error, "try another mirror").to_string();
    assert!(error.contains("hint: free some space") && !error.contains("mirror"), "{error}");
    assert_eq!(requests.try_iter().count(), 1);
}

#[test]
fn a_private_authority_is_trusted_only_when_it_is_named() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
    #[allow(deprecated, reason = "as for the client")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = Url::new(&format!("https://{}/file", listener.local_addr().unwrap()));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut tls = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            if !read_head(&mut tls).is_empty() {
                tls.write_all(format!("HTTP/1.1 {WHOLE}").as_bytes()).unwrap();
            }
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let [ca_file, path] = ["ca.pem", "file"].map(|name| folder.path().join(name));
    fs::write(&ca_file, identity.cert.pem()).unwrap();

    let client = |ca_file| Client { agent: agent(ca_file), ..client() };
    let error = client(None).download(&url, &path, 10, drop).unwrap_err().to_string();
    assert!(error.contains("set NODEKILN_CA_FILE"), "{error}");
    client(Some(&ca_file)).download(&url, &path, 10, drop).unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), BYTES);
}

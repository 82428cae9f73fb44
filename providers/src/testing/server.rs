//! An HTTP server for a stand-in, which counts requests and has mishaps.

use std::{
    collections::BTreeMap,
    fs::OpenOptions,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

pub(crate) trait Handler: Send + 'static {
    fn writes(request: &Request) -> bool;
    /// A status and a body.
    fn answer(&mut self, request: &Request) -> (u16, Value);
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mishap {
    /// The request has its effect, and gets no answer.
    Lost,
    Status(u16),
    /// This status from here on.
    Down(u16),
    /// Any task that the request starts does nothing, and says so.
    TaskFails,
}

#[derive(Default)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: BTreeMap<String, String>,
    /// Of the query, a form, or the parts of an upload, in their order. A file's is its name.
    pub(crate) fields: Vec<(String, String)>,
    /// An uploaded file, or else the body.
    pub(crate) bytes: Vec<u8>,
    pub(crate) task_fails: bool,
}

impl Request {
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|it| it.0 == name).map(|it| &*it.1)
    }

    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub(crate) struct Server<H> {
    pub(crate) url: String,
    state: Arc<Mutex<H>>,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    /// Whether each request writes.
    calls: Vec<bool>,
    mishap: Option<(usize, Mishap)>,
}

impl<H: Handler> Server<H> {
    pub(crate) fn start(state: H) -> Self {
        Self::with_tls(state, None)
    }

    pub(crate) fn with_tls(state: H, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr().unwrap()
        );
        let server = Self { url, state: Arc::new(Mutex::new(state)), log: Arc::default() };
        let copy =
            Self { url: String::new(), state: server.state.clone(), log: server.log.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // The client may hang up, as on a certificate that it does not trust.
                match &tls {
                    Some(tls) => copy
                        .serve(StreamOwned::new(
                            ServerConnection::new(tls.clone()).unwrap(),
                            stream,
                        ))
                        .ok(),
                    None => copy.serve(stream).ok(),
                };
            }
        });
        server
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, H> {
        self.state.lock().unwrap()
    }

    pub(crate) fn calls(&self) -> Vec<bool> {
        self.log.lock().unwrap().calls.clone()
    }

    pub(crate) fn reset(&self, state: H, mishap: Option<(usize, Mishap)>) {
        (*self.state(), *self.log.lock().unwrap()) = (state, Log { calls: Vec::new(), mishap });
    }

    fn serve(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let mut request = read(&mut stream)?;
        if let Some(path) = std::env::var_os("NODEKILN_TEST_CALLS") {
            let fields = BTreeMap::from_iter(request.fields.clone());
            let line = format!(
                "{}\n",
                json!({"method": request.method, "path": request.path, "fields": fields})
            );
            OpenOptions::new().append(true).open(path)?.write_all(line.as_bytes())?;
        }
        let mishap = {
            let mut log = self.log.lock().unwrap();
            let now = log.calls.len();
            log.calls.push(H::writes(&request));
            log.mishap
                .filter(|(at, it)| *at == now || *at < now && matches!(it, Mishap::Down(_)))
                .map(|it| it.1)
        };
        request.task_fails = mishap == Some(Mishap::TaskFails);
        let (status, body) = match mishap {
            Some(Mishap::Status(status) | Mishap::Down(status)) => (status, Value::Null),
            _ => self.state().answer(&request),
        };
        if mishap == Some(Mishap::Lost) {
            return Ok(());
        }
        let body = body.to_string();
        let reply = format!(
            "HTTP/1.1 {status} Reply\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        stream.get_mut().write_all(reply.as_bytes())?;
        stream.get_mut().flush()
    }
}

fn read(stream: &mut impl BufRead) -> io::Result<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).unwrap();
    let target = parsed.path.unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let headers = parsed
        .headers
        .iter()
        .map(|it| (it.name.to_lowercase(), String::from_utf8_lossy(it.value).into_owned()));
    let mut request = Request {
        method: parsed.method.unwrap().into(),
        path: path.into(),
        headers: headers.collect(),
        ..Request::default()
    };
    request.bytes = vec![0; request.header("content-length").parse().unwrap_or(0)];
    stream.read_exact(&mut request.bytes)?;

    request.fields.extend(form_urlencoded::parse(query.as_bytes()).into_owned());
    let kind = request.header("content-type").to_owned();
    if kind == "application/x-www-form-urlencoded" {
        request.fields.extend(form_urlencoded::parse(&request.bytes).into_owned());
    } else if let Some(boundary) = kind.strip_prefix("multipart/form-data; boundary=") {
        let body = std::mem::take(&mut request.bytes);
        let mut rest = body.strip_suffix(format!("\r\n--{boundary}--\r\n").as_bytes()).unwrap();
        loop {
            let end = |bytes: &[u8], mark: &[u8]| {
                bytes.windows(mark.len()).position(|it| it == mark).unwrap()
            };
            let (head, content) = rest.split_at(end(rest, b"\r\n\r\n") + 4);
            let names = Vec::from_iter(
                str::from_utf8(head).unwrap().split('"').skip(1).step_by(2).map(str::to_owned),
            );
            if let [name, file] = names.as_slice() {
                request.fields.push((name.clone(), file.clone()));
                request.bytes = content.into();
                break;
            }
            let (value, next) = content.split_at(end(content, b"\r\n"));
            request.fields.push((names[0].clone(), String::from_utf8_lossy(value).into_owned()));
            rest = &next[2..];
        }
    }
    Ok(request)
}

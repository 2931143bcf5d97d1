//! The files below a folder or a bucket's prefix, behind calls that block.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{self, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, iter, thread};

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ListResult, ObjectStore, ObjectStoreExt, PutPayload};
use tokio::runtime::{self, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::health::{Health, Watcher, root_cause};
use crate::{Error, Result, cloud};

/// A store gives one connection about 90 MB/s, so a read is cut into requests that run side by side.
pub(crate) const REQUEST_BYTES: u64 = 4 << 20;
const REQUESTS_AT_ONCE: usize = 8;

/// For TLS and signatures.
const MAX_THREADS: usize = 8;

/// How often a call that waits asks whether it is still wanted.
const TICK: Duration = Duration::from_secs(1);

/// Something to ask of a store.
pub(crate) trait Request<T>: Future<Output = object_store::Result<T>> + Send + 'static {}

impl<T, F: Future<Output = object_store::Result<T>> + Send + 'static> Request<T> for F {}

#[derive(Clone)]
pub(crate) struct Objects {
    pub uri: String,
    pub client: Arc<dyn ObjectStore>,
    pub place: Place,
    pub health: Arc<Health>,
    /// For how long reads outlast an outage, beyond the client's own retries.
    pub patience: Duration,
    pub is_wanted: Arc<dyn Fn() -> bool + Send + Sync>,
    prefix: Path,
    threads: Arc<Threads>,
}

#[derive(Clone)]
pub(crate) enum Place {
    Volume(PathBuf),
    Bucket(Arc<dyn MultipartStore>),
}

struct Threads(Handle, Option<Runtime>);

impl Drop for Threads {
    /// It does not wait, since a trainer's fork has none of the threads.
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl fmt::Debug for Objects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uri)
    }
}

impl Objects {
    /// A folder need not exist yet.
    pub fn open(uri: &str, health: Arc<Health>) -> Result<Self> {
        let bad = |why: &dyn fmt::Display| Error::Failed(format!("cannot use {uri}: {why}"));
        let shown = uri.trim_end_matches('/').to_owned();
        let (client, place, prefix): (Arc<dyn ObjectStore>, _, _) = match uri.split_once("://") {
            Some((scheme, rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let watcher = Watcher(shown.clone(), health.clone());
                let (client, uploads) =
                    cloud::connect(scheme, bucket, watcher).map_err(|error| bad(&error))?;
                (client, Place::Bucket(uploads), Path::parse(prefix))
            }
            None => {
                let folder = resolve(uri).map_err(|error| bad(&error))?;
                let prefix = Path::from_absolute_path(&folder);
                (Arc::new(LocalFileSystem::new().with_fsync(true)), Place::Volume(folder), prefix)
            }
        };
        let count = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let runtime = runtime::Builder::new_multi_thread().worker_threads(count).enable_all().build();
        let (prefix, runtime) =
            (prefix.map_err(|error| bad_path(uri, error))?, runtime.map_err(|error| bad(&error))?);
        let (threads, is_wanted) =
            (Arc::new(Threads(runtime.handle().clone(), Some(runtime))), Arc::new(|| true));
        Ok(Self { uri: shown, client, place, health, patience: Duration::ZERO, is_wanted, prefix, threads })
    }

    /// That of a file or folder below this one.
    pub fn path(&self, file: &str) -> Result<Path> {
        Path::parse(format!("{}/{file}", self.prefix))
            .map_err(|error| bad_path(&format!("{}/{file}", self.uri), error))
    }

    pub fn list(&self, folder: &str) -> Result<ListResult> {
        let list =
            |client: Arc<dyn ObjectStore>, path| async move { client.list_with_delimiter(Some(&path)).await };
        self.run("list", self.patiently(self.path(folder)?, list))
    }

    /// `None` if there is no such file.
    pub fn size(&self, file: &str) -> Result<Option<u64>> {
        self.sizes([file])?.next().unwrap_or(Ok(None))
    }

    pub fn sizes(
        &self,
        files: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<impl Iterator<Item = Result<Option<u64>>>> {
        let head = |client: Arc<dyn ObjectStore>, path| async move {
            Ok(if_found(client.head(&path).await)?.map(|found| found.size))
        };
        Ok(self.each("read from", self.paths(files)?.map(move |path| self.patiently(path, head))))
    }

    /// The bytes of each range in turn, or `None` if its file is missing. No range may be empty.
    pub fn get(
        &self,
        ranges: impl Iterator<Item = (Path, Range<u64>)>,
    ) -> impl Iterator<Item = Result<Option<Bytes>>> {
        let get = |(path, Range { start, end })| {
            self.patiently(path, move |client: Arc<dyn ObjectStore>, path| async move {
                if_found(client.get_range(&path, start..end).await)
            })
        };
        self.each("read from", ranges.map(get))
    }

    /// Fills `buffer` from the byte `start` on.
    pub fn read(&self, file: &str, start: u64, buffer: &mut [u8]) -> Result<()> {
        let (path, all) = (self.path(file)?, start..start + buffer.len() as u64);
        let answers = self.get(cut(all).map(|range| (path.clone(), range)));
        buffer.chunks_mut(REQUEST_BYTES as usize).zip(answers).try_for_each(|(part, answer)| {
            let gone = || Error::Failed(format!("{}/{file} has changed while it was being read", self.uri));
            part.copy_from_slice(&answer?.filter(|bytes| bytes.len() == part.len()).ok_or_else(gone)?);
            Ok(())
        })
    }

    /// One atomic write.
    pub fn put(&self, file: &str, bytes: impl Into<PutPayload>) -> Result<()> {
        self.run("write to", self.client.put(&self.path(file)?, bytes.into())).map(drop)
    }

    pub fn delete(&self, files: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let delete = |path| {
            let client = self.client.clone();
            async move { if_found(client.delete(&path).await).map(drop) }
        };
        self.each("delete from", self.paths(files)?.map(delete)).collect()
    }

    /// Waits for a request. `verb` is for its error.
    pub fn run<T>(&self, verb: &str, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let mut request = pin!(request);
        loop {
            match self.threads.0.block_on(async { timeout(TICK, &mut request).await }) {
                Ok(answer) => return answer.map_err(|error| self.failed(verb, &error)),
                Err(_) => self.check_wanted()?,
            }
        }
    }

    pub fn failed(&self, verb: &str, error: &dyn std::error::Error) -> Error {
        let (text, root) = (error.to_string(), root_cause(error));
        let root = if text.contains(&root) { String::new() } else { format!(" ({root})") };
        Error::Failed(format!("cannot {verb} {}: {}", self.uri, without_xml(text + &root)))
    }

    fn paths<I: IntoIterator<Item: AsRef<str>>>(&self, files: I) -> Result<std::vec::IntoIter<Path>> {
        files.into_iter().map(|file| self.path(file.as_ref())).collect::<Result<_>>().map(Vec::into_iter)
    }

    fn check_wanted(&self) -> Result<()> {
        (self.is_wanted)().then_some(()).ok_or(Error::Cancelled)
    }

    /// The answers in order, with several requests under way at any time.
    fn each<T: Send + 'static>(
        &self,
        verb: &'static str,
        mut requests: impl Iterator<Item = impl Request<T>>,
    ) -> impl Iterator<Item = Result<T>> {
        let mut tasks = Tasks::new(self, verb);
        iter::from_fn(move || {
            requests.by_ref().take(REQUESTS_AT_ONCE - tasks.len()).for_each(|request| tasks.push(request));
            tasks.pop()
        })
    }

    /// The client cannot simply retry for longer, because its requests' signatures expire.
    fn patiently<
        T: Send + 'static,
        R: Request<T>,
        F: Fn(Arc<dyn ObjectStore>, Path) -> R + Send + 'static,
    >(
        &self,
        path: Path,
        request: F,
    ) -> impl Request<T> + use<T, R, F> {
        let (client, health, patience) = (self.client.clone(), self.health.clone(), self.patience);
        async move {
            let start = Instant::now();
            loop {
                match request(client.clone(), path.clone()).await {
                    Err(object_store::Error::Generic { .. })
                        if health.has_just_failed() && start.elapsed() < patience => {}
                    answer => return answer,
                }
                sleep(TICK).await;
            }
        }
    }
}

/// Requests that are under way. Dropping them stops them.
pub(crate) struct Tasks<'a, T> {
    objects: &'a Objects,
    verb: &'static str,
    started: VecDeque<JoinHandle<object_store::Result<T>>>,
}

impl<'a, T: Send + 'static> Tasks<'a, T> {
    pub fn new(objects: &'a Objects, verb: &'static str) -> Self {
        Self { objects, verb, started: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.started.len()
    }

    pub fn push(&mut self, request: impl Request<T>) {
        self.started.push_back(self.objects.threads.0.spawn(request));
    }

    /// Waits for the oldest.
    pub fn pop(&mut self) -> Option<Result<T>> {
        let (objects, mut task) = (self.objects, self.started.pop_front()?);
        let answer =
            objects.check_wanted().and_then(|()| objects.run(self.verb, async { (&mut task).await? }));
        task.abort();
        Some(answer)
    }
}

impl<T> Drop for Tasks<'_, T> {
    fn drop(&mut self) {
        self.started.iter().for_each(JoinHandle::abort);
    }
}

/// Into requests.
pub(crate) fn cut(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> + Clone {
    (start..end).step_by(REQUEST_BYTES as usize).map(move |first| first..end.min(first + REQUEST_BYTES))
}

pub(crate) fn if_found<T>(answer: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match answer {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        answer => answer.map(Some),
    }
}

fn bad_path(uri: &str, error: object_store::path::Error) -> Error {
    Error::Failed(match error {
        object_store::path::Error::EmptySegment { .. } => {
            format!("cannot use {uri}: its path has two slashes in a row; remove one")
        }
        error => format!("cannot use {uri}: {error}"),
    })
}

/// An error's text, with only the code and the message of the document that the store has answered with.
fn without_xml(text: String) -> String {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        code: String,
        #[serde(default)]
        message: String,
    }
    let shorten = || {
        let (before, document) = text.split_at(text.find("<?xml").or(text.find("<Error"))?);
        let (document, after) = document.split_once("</Error>")?;
        let Answer { code, message } = quick_xml::de::from_str(&format!("{document}</Error>")).ok()?;
        // Azure sends a byte order mark, and the request's id in further lines.
        let (before, message) =
            (before.trim_end_matches('\u{feff}'), message.lines().next().unwrap_or_default());
        Some(format!("{before}{code}: {message}{}", after.trim_end()))
    };
    shorten().unwrap_or(text)
}

/// An absolute path with no `..` in the part that exists, which object_store would refuse.
fn resolve(folder: &str) -> io::Result<PathBuf> {
    let folder = path::absolute(crate::folder::local(folder.as_ref()).map_err(io::Error::other)?)?;
    let found = folder
        .ancestors()
        .find_map(|base| Some(base.canonicalize().ok()?.join(folder.strip_prefix(base).ok()?)));
    Ok(found.unwrap_or(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_stores_xml_only_the_code_and_the_message_are_shown() {
        let head = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
        for body in [
            format!(
                "{head}\n<Error><Code>No</Code><Message>a &amp; b</Message><RequestId>1</RequestId></Error>\n"
            ),
            format!(
                "\u{feff}{head}<Error>\n <Code>No</Code>\n <Message>a &amp; b\nRequestId:1</Message></Error>"
            ),
            "<Error><Message>a &amp; b</Message><Code>No</Code></Error>".into(),
        ] {
            assert_eq!(without_xml(format!("403: {body}")), "403: No: a & b");
        }
        for text in ["refused", "502: <Error>a proxy</Error>", "502: <?xml"] {
            assert_eq!(without_xml(text.into()), text);
        }
    }
}

//! The place that a `checkpoint.uri` names, behind calls that block.

use std::ops::{Deref, Range};
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::Certificate;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::{self, Runtime};

use crate::manifest::MANIFEST_FILE;
use crate::{Error, File, Manifest, Name, Result};

/// Enough to ride out a hiccup. A longer outage should show in the job's status.
const RETRIES: usize = 4;
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// A folder of checkpoints.
#[derive(Clone, Debug)]
pub struct Store {
    uri: String,
    pub(crate) objects: Arc<dyn ObjectStore>,
    prefix: Path,
    /// If it is on a volume.
    folder: Option<PathBuf>,
    pub(crate) runtime: Arc<Runtime>,
}

impl Store {
    /// Opens a folder, which need not exist yet, or `s3://BUCKET/PREFIX`, which `AWS_` variables configure.
    pub fn open(uri: &str) -> Result<Self> {
        let bad =
            |why: &dyn std::fmt::Display| Error::Failed(format!("cannot use {uri} for checkpoints: {why}"));
        let (objects, prefix, folder): (Arc<dyn ObjectStore>, _, _) = match uri.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                (Arc::new(s3(bucket).map_err(|error| bad(&error))?), Path::parse(prefix), None)
            }
            Some(_) => return Err(bad(&"give a folder, or s3://BUCKET/PREFIX")),
            None => {
                let folder = resolve(uri).map_err(|error| bad(&error))?;
                (
                    Arc::new(LocalFileSystem::new().with_fsync(true)),
                    Path::from_absolute_path(&folder),
                    Some(folder),
                )
            }
        };
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let (prefix, runtime) = (prefix.map_err(|error| bad(&error))?, runtime.map_err(|error| bad(&error))?);
        Ok(Self {
            uri: uri.trim_end_matches('/').to_owned(),
            objects,
            prefix,
            folder,
            runtime: Arc::new(runtime),
        })
    }

    /// Where a checkpoint is, for people.
    pub fn locate(&self, name: &Name) -> String {
        format!("{}/{name}", self.uri)
    }

    /// Every checkpoint, finished or not.
    pub fn list(&self) -> Result<Vec<Name>> {
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.prefix)));
        let folders = listing.map_err(|error| self.failed("list", &error))?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| Name::parse(folder.filename()?)).collect())
    }

    /// Writes a small file beside the checkpoints, to see that it can.
    pub fn put_probe(&self, file: &str) -> Result<()> {
        let put = self.runtime.block_on(self.objects.put(&self.prefix.clone().join(file), "probe\n".into()));
        put.map(drop).map_err(|error| self.failed("write to", &error))
    }

    /// Looks for one that another pod has written.
    pub fn find_probe(&self, file: &str) -> Result<()> {
        match self.runtime.block_on(self.objects.head(&self.prefix.clone().join(file))) {
            Err(object_store::Error::NotFound { .. }) => Err(Error::Failed(format!(
                "the first pod cannot see what another writes to {}; all pods must share one volume",
                self.uri
            ))),
            found => found.map(drop).map_err(|error| self.failed("read from", &error)),
        }
    }

    /// A store that allows no deleting can still take checkpoints.
    pub fn delete_probe(&self, file: &str) {
        _ = self.runtime.block_on(self.objects.delete(&self.prefix.clone().join(file)));
    }

    /// Finishes a checkpoint, in one atomic write.
    pub fn publish(&self, name: &Name, manifest: &Manifest) -> Result<()> {
        for File { name: file, .. } in manifest.files.iter().filter(|_| self.folder.is_some()) {
            self.size(name, file)?.ok_or_else(|| {
                Error::Failed(format!(
                    "the first pod cannot see {}/{file}; all pods must share one volume",
                    self.locate(name)
                ))
            })?;
        }
        self.put(name, MANIFEST_FILE, manifest.to_json().map_err(|error| self.failed("write to", &error))?)
    }

    /// Deletes what `newest` outdates.
    pub fn prune(&self, newest: &Name, keep: usize) -> Result<()> {
        // In doubt, one more is kept.
        let is_finished = |name: &Name| matches!(self.size(name, MANIFEST_FILE), Ok(Some(_)));
        newest.outdates(self.list()?, keep, is_finished).iter().try_for_each(|name| self.delete(name))
    }

    /// The manifest goes first, so that no half of a checkpoint passes for a damaged one.
    pub fn delete(&self, name: &Name) -> Result<()> {
        let delete = |path: &Path| match self.runtime.block_on(self.objects.delete(path)) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed("delete from", &error)),
        };
        delete(&self.path(name, MANIFEST_FILE))?;
        // A listing hides the files that a killed writer has left.
        if let Some(folder) = &self.folder {
            return match fs::remove_dir_all(folder.join(name.to_string())) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(self.failed("delete from", &error))
                }
                _ => Ok(()),
            };
        }
        let folder = self.prefix.clone().join(name.to_string());
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&folder)));
        listing
            .map_err(|error| self.failed("list", &error))?
            .objects
            .iter()
            .try_for_each(|file| delete(&file.location))
    }

    pub(crate) fn path(&self, name: &Name, file: &str) -> Path {
        self.prefix.clone().join(name.to_string()).join(file)
    }

    pub(crate) fn put(&self, name: &Name, file: &str, bytes: Vec<u8>) -> Result<()> {
        let put = self.runtime.block_on(self.objects.put(&self.path(name, file), bytes.into()));
        put.map(drop).map_err(|error| self.failed("write to", &error))
    }

    /// `None` if there is no such file.
    pub(crate) fn size(&self, name: &Name, file: &str) -> Result<Option<u64>> {
        match self.runtime.block_on(self.objects.head(&self.path(name, file))) {
            Ok(found) => Ok(Some(found.size)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed("read from", &error)),
        }
    }

    pub(crate) fn get(
        &self,
        name: &Name,
        file: &str,
        range: Range<u64>,
    ) -> Result<impl Deref<Target = [u8]>> {
        let (path, wanted) = (self.path(name, file), range.end - range.start);
        let got = if wanted == 0 {
            Ok(Default::default())
        } else {
            self.runtime.block_on(self.objects.get_range(&path, range))
        };
        let bytes = got.map_err(|error| self.failed("read from", &error))?;
        if bytes.len() as u64 != wanted {
            return Err(Error::Damaged(self.locate(name), format!("{file} ends too soon")));
        }
        Ok(bytes)
    }

    pub(crate) fn failed(&self, verb: &str, error: &dyn std::error::Error) -> Error {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let (text, root) = (error.to_string(), causes.last().map(ToString::to_string).unwrap_or_default());
        let root = if text.contains(&root) { String::new() } else { format!(" ({root})") };
        Error::Failed(format!("cannot {verb} {}: {text}{root}", self.uri))
    }
}

fn s3(bucket: &str) -> object_store::Result<AmazonS3> {
    #[expect(deprecated, reason = "the operator uses ring too, and one library is enough")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails if there is one already.
    _ = provider.install_default();
    // The sidecar's image has no certificates. SSL_CERT_FILE adds to these.
    let mut roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| Certificate::from_der(root));
    let mut options = roots.try_fold(ClientOptions::new(), |options, root| {
        root.map(|root| options.with_root_certificate(root))
    })?;
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    for (name, value) in variables.filter(|(name, _)| name.starts_with("AWS_")) {
        // Whoever writes http:// means it.
        if name.starts_with("AWS_ENDPOINT") && value.starts_with("http://") {
            options = options.with_allow_http(true);
        } else if let Ok(key) = name["AWS_".len()..].to_ascii_lowercase().parse() {
            options = options.with_config(key, value);
        }
    }
    let retry = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_TIMEOUT, ..Default::default() };
    AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_client_options(options)
        .with_retry(retry)
        .build()
}

/// An absolute path with no `..` in the part that exists, which object_store would refuse.
fn resolve(folder: &str) -> io::Result<PathBuf> {
    let folder = path::absolute(crate::folder::local(folder.as_ref())?)?;
    let found = folder
        .ancestors()
        .find_map(|base| Some(base.canonicalize().ok()?.join(folder.strip_prefix(base).ok()?)));
    Ok(found.unwrap_or(folder))
}

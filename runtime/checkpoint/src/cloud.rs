//! The clients of S3, Google Cloud Storage and Azure Blob Storage, which environment variables configure.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::Certificate;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};

use crate::health::Watcher;

/// For how long a request is tried again.
const RETRY_TIME: Duration = Duration::from_secs(60);
const MAX_PAUSE: Duration = Duration::from_secs(3);

/// Less than `RETRY_TIME`, so that a request whose connection hangs gets another.
const REQUEST_TIME: Duration = Duration::from_secs(50);

pub(crate) type Clients = (Arc<dyn ObjectStore>, Arc<dyn MultipartStore>);
type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Whether this is the URL of something in a bucket.
pub fn is_bucket(uri: &str) -> bool {
    matches!(uri.split_once("://"), Some(("s3" | "gs" | "az", _)))
}

pub(crate) fn connect(scheme: &str, bucket: &str, watcher: Watcher) -> Result<Clients> {
    #[expect(deprecated, reason = "the operator uses ring too, and one library is enough")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails if there is one already.
    _ = provider.install_default();
    let backoff = BackoffConfig { max_backoff: MAX_PAUSE, ..Default::default() };
    let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_TIME };
    macro_rules! build {
        ($builder:expr, $options:expr) => {{
            let builder =
                $builder.with_client_options($options).with_retry(retry).with_http_connector(watcher);
            let client = Arc::new(builder.build()?);
            Ok((client.clone(), client))
        }};
    }
    match scheme {
        "s3" if !bucket.is_empty() => {
            // Some stores lack bulk deletes.
            let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_disable_bulk_delete(true);
            build!(builder, options("AWS_")?)
        }
        "gs" if !bucket.is_empty() => {
            build!(GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket), options("GOOGLE_")?)
        }
        "az" if !bucket.is_empty() => {
            env::var("AZURE_STORAGE_ACCOUNT_NAME").map_err(|_| "set AZURE_STORAGE_ACCOUNT_NAME")?;
            build!(MicrosoftAzureBuilder::from_env().with_container_name(bucket), options("AZURE_")?)
        }
        _ => Err("give a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX".into()),
    }
}

/// From the variables that begin with `prefix`.
fn options(prefix: &str) -> Result<ClientOptions> {
    // The sidecar's image has no certificates. SSL_CERT_FILE adds to these.
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| Certificate::from_der(root));
    let mut roots = public.collect::<object_store::Result<Vec<_>>>()?;
    let mut options = ClientOptions::new().with_timeout(REQUEST_TIME);
    for (name, value) in env::vars_os() {
        let name = name.to_str().and_then(|name| name.strip_prefix(prefix));
        let Some((name, value)) = name.zip(value.to_str().filter(|value| !value.is_empty())) else {
            continue;
        };
        if name == "CA_BUNDLE" {
            let pem =
                fs::read(value).map_err(|error| format!("cannot read {prefix}{name}, {value}: {error}"))?;
            roots.extend(Certificate::from_pem_bundle(&pem)?);
        } else if (name.contains("ENDPOINT") || name == "BASE_URL") && value.starts_with("http://") {
            // Whoever writes http:// means it.
            options = options.with_allow_http(true);
        } else if let Ok(key) = name.to_ascii_lowercase().parse() {
            options = options.with_config(key, value);
        }
    }
    Ok(roots.into_iter().fold(options, ClientOptions::with_root_certificate))
}

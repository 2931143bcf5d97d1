//! Watches a bucket's requests, whose retries would otherwise hide an outage for as long as they last.

use std::error::Error;
use std::io::{self, Write};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use tokio::time::timeout;

/// A shorter outage is not worth a user's attention.
const NOTABLE: Duration = Duration::from_secs(3);

/// A store that has answered no request for this long is taken to be down.
const SILENCE: Duration = Duration::from_secs(15);

/// How a store has been answering.
#[derive(Debug, Default)]
pub struct Health(Mutex<Record>);

#[derive(Debug, Default)]
struct Record {
    last_success: Option<Instant>,
    last_failure: Option<Instant>,
    /// Since when every request has failed, and how the last did.
    outage: Option<(Instant, String)>,
    is_logged: bool,
}

impl Health {
    /// What to tell the user, while requests are being tried again.
    pub fn outage(&self) -> Option<String> {
        let outage = self.lock().outage.clone().filter(|(since, _)| since.elapsed() > NOTABLE);
        outage.filter(|_| self.has_just_failed()).map(|(_, text)| text)
    }

    /// Whether a request has lately failed in a way that may pass.
    pub(crate) fn has_just_failed(&self) -> bool {
        self.lock().last_failure.is_some_and(|at| at.elapsed() < SILENCE + NOTABLE)
    }

    fn succeed(&self) {
        let mut record = self.lock();
        (record.last_success, record.outage, record.is_logged) = (Some(Instant::now()), None, false);
    }

    fn fail(&self, text: String) {
        let mut record = self.lock();
        let since = record.outage.take().map_or_else(Instant::now, |(since, _)| since);
        if since.elapsed() > NOTABLE && !std::mem::replace(&mut record.is_logged, true) {
            _ = writeln!(io::stderr(), "shardkeep: {text}");
        }
        (record.last_failure, record.outage) = (Some(Instant::now()), Some((since, text)));
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes clients that report on the store at this uri.
#[derive(Clone, Debug)]
pub(crate) struct Watcher(pub String, pub Arc<Health>);

#[derive(Debug)]
struct Watched(HttpClient, Watcher);

impl HttpConnector for Watcher {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Watched(ReqwestConnector::default().connect(options)?, self.clone())))
    }
}

#[async_trait::async_trait]
impl HttpService for Watched {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Self(client, Watcher(uri, health)) = self;
        // Only the host, since a query may hold a token.
        let host = request.uri().host().unwrap_or_default().to_owned();
        let fail = |how: &str| {
            health.fail(format!("the store {uri} is down, and is being tried again ({host}: {how})"))
        };
        let mut call = pin!(client.execute(request));
        let result = loop {
            match timeout(SILENCE, &mut call).await {
                Ok(result) => break result,
                Err(_) if health.lock().last_success.is_some_and(|at| at.elapsed() < SILENCE) => {}
                Err(_) => fail("no answer"),
            }
        };
        match result.as_ref().map(HttpResponse::status).map_err(|error| root_cause(error)) {
            Ok(status) if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                fail(&status.to_string());
            }
            Ok(_) => health.succeed(),
            // No retry mends that.
            Err(cause) if cause.contains("invalid peer certificate") => {
                let fix = "for a private CA, set SSL_CERT_FILE to its certificate";
                return Err(HttpError::new(
                    HttpErrorKind::Unknown,
                    io::Error::other(format!("{cause}; {fix}")),
                ));
            }
            Err(cause) => fail(&cause),
        }
        result
    }
}

pub(crate) fn root_cause(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

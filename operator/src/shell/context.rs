//! What all passes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hmac::Hmac;
use kube::Client;
use kube::runtime::events::Recorder;
use serde_json::Value;
use sha2::Sha256;
use shardkeep_pod::Progress;

use super::cache::Cache;
use super::logs::Keeper;
use super::metrics::Metrics;
use super::polls::{LastAnswers, Recent};
use crate::objects::RuntimeDefaults;
use crate::view::{Cause, Owned, PodView};

pub struct Context {
    pub client: Client,
    pub defaults: RuntimeDefaults,
    pub status_readers: Option<Value>,
    pub pods: Cache<PodView>,
    pub logs: Keeper,
    pub others: Vec<Cache<Owned>>,
    pub key: Hmac<Sha256>,
    pub last_answers: LastAnswers,
    pub progress: Recent<Progress>,
    pub warnings: Recent<Cause>,
    pub recorder: Recorder,
    pub metrics: Arc<Metrics>,
    /// Whether the API server has turned out not to know containers' restart rules.
    pub lacks_restart_rules: AtomicBool,
}

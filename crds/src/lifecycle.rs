//! The parts of a spec that say where a job queues, when it fails, and what is left of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::rules;

/// Exits of a trainer that no restart can mend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PodFailurePolicy {
    /// The job fails at once if any matches.
    #[schemars(length(max = 20))]
    pub rules: Vec<FailureRule>,
}

/// One kind of exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// What a match does.
    pub action: FailureAction,
    /// The trainer's exit codes. A signal counts as 128 plus its number.
    pub on_exit_codes: ExitCodes,
}

/// What a rule does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailureAction {
    /// Fails the job, with no restart.
    FailJob,
}

/// A set of exit codes other than 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ExitCodes {
    /// Whether the codes that match are those listed, or all others.
    pub operator: SetOperator,
    /// The codes.
    #[schemars(length(min = 1, max = 255), inner(range(min = 1, max = 255)))]
    pub values: Vec<u8>,
}

/// Whether a list names a set, or all but it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SetOperator {
    /// The listed codes.
    In,
    /// All others.
    NotIn,
}

impl PodFailurePolicy {
    pub(crate) fn fatal_codes(&self) -> Vec<u8> {
        let matches = |code: u8, rule: &FailureRule| {
            rule.on_exit_codes.values.contains(&code) == (rule.on_exit_codes.operator == SetOperator::In)
        };
        (1..=u8::MAX).filter(|&code| self.rules.iter().any(|rule| matches(code, rule))).collect()
    }
}

/// When a finished job's stopped pods stay, for their logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KeepPods {
    /// Until the job is deleted.
    #[default]
    Always,
    /// Only if the job has failed.
    OnFailure,
    /// They are deleted.
    Never,
}

/// Has the pods admitted and placed all together, or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules::gang()))]
pub struct Gang {
    /// What queues and places the pods. It must be installed.
    pub system: GangSystem,
    /// Kueue's LocalQueue, or Volcano's Queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub queue: Option<String>,
}

/// What queues and places a gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GangSystem {
    /// Kueue, with its pod integration.
    Kueue,
    /// Volcano.
    Volcano,
    /// The coscheduling plugin.
    Coscheduling,
}

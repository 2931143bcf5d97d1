//! The CEL rules. The API server runs them at `kubectl apply`, and [`crate::load`] runs the same text.

use kube::core::Rule;
use serde_json::{Value, json};

use crate::size::PATTERN;

/// The longest name of a job. A pod's host name is `NAME-1023` at worst, and may have 63 characters.
const MAX_NAME_LEN: usize = 58;

/// CEL cannot fold, so the product of the axes' sizes is written out for this many.
pub(crate) const MAX_AXES: usize = 8;

const FIXED_FIELDS: [&str; 13] = [
    "ranksPerPod",
    "device",
    "gpu",
    "precision",
    "chunks",
    "offload",
    "ioPool",
    "processGroups",
    "podFailurePolicy",
    "keepPods",
    "gang",
    "runtime",
    "template",
];

/// CEL has no `isString`, and only a string equals its own text.
const IS_TEXT: &str = "self == string(self)";

fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

pub(crate) fn name_length() -> Rule {
    Rule::new(format!("size(self.metadata.name) <= {MAX_NAME_LEN}")).message(
        format!("metadata.name is too long for the pods' host names: use at most {MAX_NAME_LEN} characters")
            .as_str(),
    )
}

pub(crate) fn name_letters() -> Rule {
    Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')").message(
        "metadata.name also names a Service: use lower-case letters, digits and '-', starting with a letter",
    )
}

pub(crate) fn spec() -> Value {
    let axes = "self.processGroups";
    let world = "self.replicas * self.ranksPerPod";
    let factors: Vec<_> = (0..MAX_AXES)
        .map(|i| format!("(size({axes}) > {i} && has({axes}[{i}].size) ? {axes}[{i}].size : 1)"))
        .collect();
    let product = factors.join(" * ");
    let all_sized = format!("{axes}.all(g, has(g.size))");
    let sizes = format!("{axes}.filter(g, has(g.size)).map(g, g.size)");
    let containers = "self.template.spec.containers";
    let trainer = format!(
        "({containers}.exists(c, c.name == 'trainer') ? {containers}.filter(c, c.name == 'trainer') : [{containers}[0]])"
    );
    let gpus_agree = ["limits", "requests"].map(|kind| {
        let gpus = format!("c.resources.{kind}.nvidia__dot__com__slash__gpu");
        format!(
            "(!has(c.resources.{kind}) || !has({gpus}) || !has(self.gpu) && int({gpus}) == self.ranksPerPod)"
        )
    });
    let fixed = FIXED_FIELDS.map(|field| {
        json!({
            "rule": format!("has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"),
            "fieldPath": format!(".{field}"),
            "message": "cannot change: delete the job and create it again, and it resumes from its checkpoint",
        })
    });
    let rules = json!([
        {
            "rule": "!has(self.gpu) || self.device == 'cuda'",
            "fieldPath": ".gpu",
            "message": "is only used with device: cuda: set that, or leave it out",
        },
        {
            "rule": format!(
                "self.device != 'cuda' || !has(self.template) || {trainer}.all(c, !has(c.resources) || {})",
                gpus_agree.join(" && ")
            ),
            "fieldPath": ".template",
            "message": "the trainer gets one GPU for each of ranksPerPod: remove nvidia.com/gpu from its resources",
        },
        {
            "rule": format!("[{product}].all(p, {all_sized} ? p == {world} : ({world}) % p == 0)"),
            "fieldPath": ".processGroups",
            "message": "the sizes must multiply to replicas * ranksPerPod",
            "messageExpression": format!(
                "'the sizes %s must %s replicas * ranksPerPod = %d * %d = %d: change a size or replicas'.format([\
                 {sizes}, {all_sized} ? 'multiply to' : 'multiply to a divisor of', \
                 self.replicas, self.ranksPerPod, {world}])"
            ),
        },
    ]);
    rules.as_array().into_iter().flatten().cloned().chain(fixed).collect()
}

/// Whether the job has pods that may hold state.
const IS_LIVE: &str = "has(oldSelf.status) && has(oldSelf.status.roster) && oldSelf.status.roster.isLive";

pub(crate) fn stopping_needs_a_checkpoint() -> Rule {
    let is_stopping = "self.spec.replicas != size(oldSelf.status.roster.pods) || self.spec.suspend";
    Rule::new(format!("!({IS_LIVE}) || has(self.spec.checkpoint) || !({is_stopping})")).message(
        "suspending or resizing a running job would lose its state, because it has no spec.checkpoint: add one with an s3://, gs:// or az:// uri first",
    )
}

pub(crate) fn mounts_need_new_pods() -> Rule {
    let has_volume = |job| format!("has({job}.spec.checkpoint) && has({job}.spec.checkpoint.volume)");
    let (new, old) = (has_volume("self"), has_volume("oldSelf"));
    let is_same = format!(
        "has(oldSelf.spec.checkpoint) && ({new} ? {old} && self.spec.checkpoint.volume == oldSelf.spec.checkpoint.volume \
         : !({old}) && self.spec.checkpoint.uri == oldSelf.spec.checkpoint.uri)"
    );
    let needs_none = "!has(self.spec.checkpoint) || self.spec.checkpoint.uri.contains('://')";
    Rule::new(format!("!({IS_LIVE}) || {needs_none} || {is_same}")).message(
        "running pods cannot mount another spec.checkpoint.volume or folder: use a bucket, or suspend the job \
         first if it has a checkpoint",
    )
}

pub(crate) fn gang() -> Value {
    json!([
        rule("self.system != 'kueue' || has(self.queue)", "kueue needs a queue: name a LocalQueue"),
        rule(
            "self.system != 'coscheduling' || !has(self.queue)",
            "coscheduling has no queues: leave queue out"
        ),
    ])
}

pub(crate) fn checkpoint() -> Value {
    json!([
        rule(
            "!self.uri.contains('://') || self.uri.matches('^(s3|gs|az)://[^/]')",
            "uri must be a folder, such as /checkpoints/gpt2, or s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX"
        ),
        rule(
            "!has(self.volume) || self.uri.matches('^/[^/]')",
            "with a volume, uri must be a folder such as /checkpoints/gpt2, in which /checkpoints is the volume"
        ),
        rule(
            "!has(self.volume) || !has(self.volume.emptyDir) && !has(self.volume.ephemeral)",
            "an emptyDir or ephemeral volume goes with its pod, and the checkpoints with it: use a \
             persistentVolumeClaim that all pods share, or a bucket"
        ),
    ])
}

/// Each bad value breaks exactly one of these, so the user reads one fix.
fn size_spelling() -> Vec<Value> {
    let millis = "self.matches('^[0-9.]+m$')";
    vec![
        rule(
            &format!("{IS_TEXT} ? !{millis} : true"),
            "the suffix m means millibytes: write Mi, as in 32Mi, or M",
        ),
        rule(
            &format!("{IS_TEXT} ? self == 'auto' || {millis} || self.matches('{PATTERN}') : self >= 0"),
            "must be auto, a number of bytes, or a quantity such as 32Mi (Ki, Mi, Gi, Ti, k, M, G, T; no B)",
        ),
    ]
}

pub(crate) fn cache_size() -> Value {
    size_spelling().into()
}

pub(crate) fn chunk_size() -> Value {
    size_within(256, 2 << 30, "must be from 256 bytes to 2Gi, as in 32Mi, or auto")
}

pub(crate) fn buffer_size() -> Value {
    size_within(1, 1 << 30, "must be from 1 byte to 1Gi, as in 8Mi")
}

fn size_within(min: u64, max: u64, message: &str) -> Value {
    let mut rules = size_spelling();
    rules.push(rule(
        &format!(
            "{IS_TEXT} ? !self.matches('{PATTERN}') || !quantity(self).isLessThan(quantity('{min}')) \
             && !quantity(self).isGreaterThan(quantity('{max}')) : self < 0 || self >= {min} && self <= {max}"
        ),
        message,
    ));
    rules.into()
}

pub(crate) fn offload() -> Value {
    json!([
        rule(
            "!self.parameters || self.device != 'none'",
            "parameters: true needs a place for them: set device to nvme or cpu"
        ),
        rule(
            "self.device == 'nvme' || !has(self.path) && !has(self.volume)",
            "path and volume are only used with device: nvme: set that, or leave them out"
        ),
    ])
}

pub(crate) fn axes() -> Value {
    json!([
        rule("self.all(a, self.exists_one(b, a.name == b.name))", "two axes have one name: rename one"),
        rule("size(self.filter(g, !has(g.size))) <= 1", "only one axis may omit size: give the others one"),
    ])
}

pub(crate) fn axis_name() -> Value {
    json!([rule(
        "self.matches('^[A-Za-z][-A-Za-z0-9_]*$')",
        "use letters, digits, '-' and '_', starting with a letter"
    )])
}

pub(crate) fn containers() -> Value {
    json!([rule(
        "(self.exists(c, c.name == 'trainer') ? self.filter(c, c.name == 'trainer') : [self[0]])\
         .all(c, has(c.command) && size(c.command) > 0)",
        "the trainer (the container named trainer, else the first) needs a command, such as \
         command: [python, train.py], because the launcher takes the place of the image's entrypoint",
    )])
}

pub(crate) fn restart_policy() -> Value {
    json!([rule("self == 'Never'", "a trainer cannot be restarted alone: write Never, or leave it out")])
}

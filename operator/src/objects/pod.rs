//! The user's template, with the runtime injected.

use std::net::{IpAddr, SocketAddr};

use kube::ResourceExt;
use serde_json::{Value, json};
use shardkeep_crds::{
    Container, Device, Offload, OffloadDevice, TrainingJob, TrainingJobSpec, append, literal,
};
use shardkeep_pod::{SIDECAR_ENV_PREFIX, STATUS_PATH};

use super::common::{metadata, shared_name, tag};
use super::gpu::{self, hosts_sidecar_in_trainer};
use super::{checkpoint, claims, gang, placement, resources};
use crate::names::{
    GENERATION_LABEL, INDEX_LABEL, INJECTOR, JOB_LABEL, KILLED, LONG_GRACE_ANNOTATION, PEER_PORT,
    ROSTER_ANNOTATION, ROSTER_KEY, RUNTIME_DIR, SECRET_KEY, SIDECAR, STATUS_PORT, TRAINER_ANNOTATION,
};

const OPERATOR_BINARY: &str = "/usr/local/bin/shardkeep-operator";
const OUTCOME_FILE: &str = "/dev/termination-log";
/// Where container runtimes mount NVIDIA's driver, beyond the loader's own folders. The image has no loader cache.
const DRIVER_FOLDERS: &str = "/usr/local/nvidia/lib64:/usr/local/nvidia/lib:/usr/lib64";
/// The image's own user.
const NON_ROOT: u32 = 65532;

/// A pod ends as soon as its state is safe, so this is only an upper bound: a minute for each 5 GB at 90 MB/s.
const LONG_GRACE_SECONDS: u32 = 900;

/// One of the volumes that the operator adds.
struct Volume {
    name: &'static str,
    path: &'static str,
}

const RUNTIME: Volume = Volume { name: "shardkeep-runtime", path: RUNTIME_DIR };
/// Where the init container sees `RUNTIME`, because its own path holds the originals.
const INJECTED: Volume = Volume { name: RUNTIME.name, path: "/injected" };
const SOCKET: Volume = Volume { name: "shardkeep-socket", path: "/run/shardkeep" };
const ROSTER: Volume = Volume { name: "shardkeep-roster", path: "/etc/shardkeep/roster" };
const SECRET: Volume = Volume { name: "shardkeep-secret", path: "/etc/shardkeep/secret" };
const OFFLOAD: Volume = Volume { name: "shardkeep-offload", path: "/var/lib/shardkeep" };
const SHM: Volume = Volume { name: "shardkeep-shm", path: "/dev/shm" };

impl Volume {
    fn mount(&self) -> Value {
        json!({"name": self.name, "mountPath": self.path})
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }
}

/// What the operator's installation decides about every sidecar.
#[derive(Clone, Debug)]
pub struct RuntimeDefaults {
    pub image: String,
    pub pull_policy: String,
    /// The wildcard address of the cluster's IP family.
    pub listen: IpAddr,
}

/// The job's pod number `index`, for a generation. It fails only for what the CRD's rules cannot see.
pub fn pod(
    job: &TrainingJob,
    index: u32,
    generation: u64,
    defaults: &RuntimeDefaults,
) -> Result<Value, String> {
    let (template, trainer) =
        job.spec.template.as_ref().zip(job.spec.trainer()).ok_or("there is no trainer")?;
    let (name, hostname) = (job.name_any(), format!("{}-{index}", job.name_any()));

    let mut given = template.metadata.clone().unwrap_or_default();
    given.labels.extend([(JOB_LABEL.into(), name.clone()), (INDEX_LABEL.into(), index.to_string())]);
    given.labels.insert(GENERATION_LABEL.into(), generation.to_string());
    given.annotations.entry("kubectl.kubernetes.io/default-container".into()).or_insert(trainer.name.clone());
    given.annotations.insert(TRAINER_ANNOTATION.into(), trainer.name.clone());
    given.annotations.remove(ROSTER_ANNOTATION);
    // A replacement has a new name, so that it need not wait for the old pod to go.
    let pod_name = format!("{hostname}-{}-{generation}", tag(job));
    let mut metadata = metadata(job, &pod_name);
    let mut spec = json!(template.spec);
    job.status.iter().for_each(|status| gang::enlist(job, &status.roster, &mut given, &mut spec));
    metadata["labels"] = json!(given.labels);
    metadata["annotations"] = json!(given.annotations);

    spec["restartPolicy"] = json!("Never");
    spec["hostname"] = json!(hostname);
    spec["subdomain"] = json!(name);
    if spec["automountServiceAccountToken"].is_null() {
        spec["automountServiceAccountToken"] = json!(false);
    }
    if has_long_grace(job) {
        spec["terminationGracePeriodSeconds"] = json!(LONG_GRACE_SECONDS);
        metadata["annotations"][LONG_GRACE_ANNOTATION] = json!("true");
    }
    placement::steer(job, &mut spec);
    let ours = runtime_container(job, &spec, defaults);
    let (mut sidecar, is_hosted) =
        (sidecar(ours.clone(), job, index, defaults.listen)?, hosts_sidecar_in_trainer(job));
    append(
        &mut sidecar["args"],
        ["--name", &pod_name].into_iter().chain(is_hosted.then_some("--hosted")).map(Value::from),
    );
    checkpoint::mount(job, &mut spec, &json!(trainer), &mut sidecar)?;
    let mut trainer = launcher(trainer, is_hosted.then_some(&sidecar));
    gpu::equip(job, &mut spec, &mut trainer, &mut sidecar);
    spec["containers"][template.spec.trainer_index()] = trainer;
    // After the user's own, which may take long, so that running sidecars mean a job that can start.
    append(&mut spec["initContainers"], [injector(ours)].into_iter().chain((!is_hosted).then_some(sidecar)));
    append(&mut spec["volumes"], volumes(job).into_iter().chain(offload_volume(job)));
    claims::merge(&mut spec);

    Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// Whether the operator sets the pods' grace period, because they have state to save and the template sets none.
pub fn has_long_grace(job: &TrainingJob) -> bool {
    let is_set = job
        .spec
        .template
        .iter()
        .any(|template| template.spec.rest.contains_key("terminationGracePeriodSeconds"));
    !is_set && (job.spec.checkpoint.is_some() || job.spec.replicas > 1)
}

/// The same pod, but a trainer container that is killed, as for lack of memory, comes back beside its sidecar.
///
/// Kubernetes accepts that from 1.35. A hosted sidecar would die with the container, so such a pod gets no rule.
pub fn with_restart_rule(job: &TrainingJob, pod: &Value) -> Option<Value> {
    let template = job
        .spec
        .template
        .as_ref()
        .filter(|_| !hosts_sidecar_in_trainer(job) && !job.spec.is_fatal(KILLED))?;
    let mut pod = pod.clone();
    let trainer = &mut pod["spec"]["containers"][template.spec.trainer_index()];
    trainer["restartPolicy"] = json!("Never");
    trainer["restartPolicyRules"] =
        json!([{"action": "Restart", "exitCodes": {"operator": "In", "values": [KILLED]}}]);
    Some(pod)
}

fn volumes(job: &TrainingJob) -> [Value; 5] {
    [
        json!({"name": RUNTIME.name, "emptyDir": {}}),
        json!({"name": SOCKET.name, "emptyDir": {}}),
        // Optional, because the roster holds the addresses that pods get only once they have started.
        json!({"name": ROSTER.name, "configMap": {"name": shared_name(job), "optional": true}}),
        json!({"name": SECRET.name, "secret": {"secretName": shared_name(job)}}),
        json!({"name": SHM.name, "emptyDir": {"medium": "Memory"}}),
    ]
}

fn offload_volume(job: &TrainingJob) -> Option<Value> {
    let Offload { device, volume, .. } = &job.spec.offload;
    let mut volume = if volume.is_empty() { json!({"emptyDir": {}}) } else { json!(volume) };
    volume["name"] = json!(OFFLOAD.name);
    (*device == OffloadDevice::Nvme).then_some(volume)
}

/// The user's words stay in `command` and `args`, so kubelet expands `$(VAR)` in them just as before.
///
/// With a `hosted` sidecar, the launcher starts its process, and the container takes over all that it needs.
fn launcher(trainer: &Container, hosted: Option<&Value>) -> Value {
    let (binary, socket) = (RUNTIME.file("bin/shardkeep"), SOCKET.file("sidecar.sock"));
    let python = RUNTIME.file("python");
    let launch =
        [&binary, "launch", "--socket", &socket, "--python-path", &python, "--outcome", OUTCOME_FILE];
    let of_sidecar =
        |field| hosted.and_then(|sidecar| sidecar[field].as_array()).into_iter().flatten().cloned();
    let sidecar_words =
        of_sidecar("command").chain(of_sidecar("args")).flat_map(|word| [json!("--sidecar"), word]);
    let words = ["--"].into_iter().chain(trainer.command.iter().map(String::as_str)).map(Value::from);

    let mut container = json!(trainer);
    container["command"] = launch.into_iter().map(Value::from).chain(sidecar_words).chain(words).collect();
    if let Some(sidecar) = hosted {
        append(&mut container["env"], set_apart(of_sidecar("env")));
        append(&mut container["ports"], of_sidecar("ports"));
        let own = container["volumeMounts"].as_array().cloned().unwrap_or_default();
        let is_new = |mount: &Value| *mount != SOCKET.mount() && !own.contains(mount);
        append(&mut container["volumeMounts"], of_sidecar("volumeMounts").filter(is_new));
        if container["readinessProbe"].is_null() {
            container["readinessProbe"] = sidecar["readinessProbe"].clone();
        }
    }
    container["terminationMessagePath"] = json!(OUTCOME_FILE);
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    let mounts = &mut container["volumeMounts"];
    let is_shm =
        |mount: &Value| mount["mountPath"].as_str().is_some_and(|p| p.trim_end_matches('/') == SHM.path);
    let shm = (!mounts.as_array().into_iter().flatten().any(is_shm)).then(|| SHM.mount());
    append(mounts, [RUNTIME.mount(), SOCKET.mount()].into_iter().chain(shm));
    container
}

/// Renames a hosted sidecar's variables, and their references to each other, so that none replaces the trainer's.
fn set_apart(variables: impl Iterator<Item = Value>) -> impl Iterator<Item = Value> {
    let mut earlier = Vec::<String>::new();
    variables.map(move |mut variable| {
        if let Some(value) = variable["value"].as_str() {
            let rename = |text: &str| {
                earlier.iter().fold(text.to_owned(), |text, name| {
                    text.replace(&format!("$({name})"), &format!("$({SIDECAR_ENV_PREFIX}{name})"))
                })
            };
            // `$$` is kubelet's escape.
            variable["value"] = json!(Vec::from_iter(value.split("$$").map(rename)).join("$$"));
        }
        let name = variable["name"].as_str().unwrap_or_default().to_owned();
        variable["name"] = json!(format!("{SIDECAR_ENV_PREFIX}{name}"));
        earlier.push(name);
        variable
    })
}

/// What the init container and the sidecar have in common.
fn runtime_container(job: &TrainingJob, pod_spec: &Value, defaults: &RuntimeDefaults) -> Value {
    // Sidecars of two releases need not understand each other.
    let running = job.status.as_ref().and_then(|status| status.roster.image.as_ref());
    let mut container = json!({
        "image": job.spec.runtime.image.as_ref().or(running).unwrap_or(&defaults.image),
        "imagePullPolicy": defaults.pull_policy,
        "resources": resources::of_runtime(job),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
        },
    });
    // The restricted level demands a profile and OpenShift's anyuid refuses one, so the template decides.
    if job
        .spec
        .trainer()
        .is_some_and(|trainer| json!(trainer)["securityContext"]["seccompProfile"].is_object())
    {
        container["securityContext"]["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    if pod_spec["securityContext"]["runAsUser"] == 0 {
        container["securityContext"]["runAsUser"] = json!(NON_ROOT);
    }
    container
}

fn injector(mut container: Value) -> Value {
    container["name"] = json!(INJECTOR);
    container["command"] = json!([OPERATOR_BINARY, "inject", INJECTED.path]);
    container["volumeMounts"] = json!([INJECTED.mount()]);
    container
}

fn sidecar(mut container: Value, job: &TrainingJob, index: u32, listen: IpAddr) -> Result<Value, String> {
    // While a resize is under way, a replacement must still fit the pods that there are.
    let recorded = job.status.as_ref().map(|status| status.roster.pods.len() as u32).filter(|&pods| pods > 0);
    let spec = TrainingJobSpec { replicas: recorded.unwrap_or(job.spec.replicas), ..job.spec.clone() };
    let settings = spec.settings().map_err(|error| error.to_string())?;
    let flags = [
        ("--settings", literal(&json!(settings).to_string())),
        ("--pod", index.to_string()),
        ("--socket", SOCKET.file("sidecar.sock")),
        ("--roster", ROSTER.file(ROSTER_KEY)),
        ("--secret-file", SECRET.file(SECRET_KEY)),
        ("--peer-listen", SocketAddr::new(listen, PEER_PORT).to_string()),
        ("--status-listen", SocketAddr::new(listen, STATUS_PORT).to_string()),
    ];
    container["name"] = json!(SIDECAR);
    container["restartPolicy"] = json!("Always");
    // A static program cannot load the driver.
    let program = if job.spec.device == Device::Cuda { "bin/shardkeep-dynamic" } else { "bin/shardkeep" };
    container["command"] = json!([RUNTIME.file(program), "sidecar"]);
    container["args"] = flags.iter().flat_map(|(flag, value)| [*flag, value]).collect();
    container["env"] = json!(job.spec.runtime.env);
    container["ports"] =
        json!([{"name": "shardkeep-http", "containerPort": STATUS_PORT}, {"containerPort": PEER_PORT}]);
    container["volumeMounts"] = json!([SOCKET.mount(), ROSTER.mount(), SECRET.mount()]);
    append(&mut container["volumeMounts"], job.spec.runtime.volume_mounts.clone());
    if job.spec.device == Device::Cuda && !hosts_sidecar_in_trainer(job) {
        let search = json!({"name": "LD_LIBRARY_PATH", "value": DRIVER_FOLDERS});
        let is_chosen = job.spec.runtime.env.iter().any(|given| search["name"] == given.name);
        append(&mut container["env"], (!is_chosen).then_some(search));
    }
    if offload_volume(job).is_some() {
        append(&mut container["args"], [json!("--offload-folder"), json!(OFFLOAD.path)]);
        append(&mut container["volumeMounts"], [OFFLOAD.mount()]);
    }
    // Never a liveness probe: a restart would throw the state away.
    container["readinessProbe"] = json!({"httpGet": {"path": STATUS_PATH, "port": STATUS_PORT}, "periodSeconds": 5, "timeoutSeconds": 5});
    Ok(container)
}

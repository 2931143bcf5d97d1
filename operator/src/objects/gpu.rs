//! The two ways in which a pod gets its GPUs.

use serde_json::{Value, json};
use shardkeep_crds::{Device, GPU_RESOURCE, TrainingJob, append};

use super::common::{metadata, shared_name};

const CLAIM: &str = "shardkeep-gpus";

/// The device plugin gives a GPU to one container only, so the sidecar's process must then be in the trainer's.
pub fn hosts_sidecar_in_trainer(job: &TrainingJob) -> bool {
    job.spec.device == Device::Cuda && job.spec.gpu.is_none()
}

/// From which each pod gets a claim of its own, if the job uses dynamic resource allocation.
pub fn claim_template(job: &TrainingJob) -> Option<Value> {
    let exactly =
        json!({"deviceClassName": job.spec.gpu.as_ref()?.device_class_name, "count": job.spec.ranks_per_pod});
    Some(json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata(job, &shared_name(job)),
        "spec": {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}},
    }))
}

/// Gives the trainer, and the sidecar if it has a container, one GPU for each rank.
pub(super) fn equip(job: &TrainingJob, spec: &mut Value, trainer: &mut Value, sidecar: &mut Value) {
    if job.spec.device != Device::Cuda {
        return;
    }
    append(
        &mut spec["tolerations"],
        [json!({"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"})],
    );
    // Left alone, NCCL would rather bootstrap over an InfiniBand interface, which other pods may not reach.
    let interface = json!({"name": "NCCL_SOCKET_IFNAME", "value": "eth0"});
    let is_chosen =
        trainer["env"].as_array().into_iter().flatten().any(|given| given["name"] == interface["name"]);
    append(&mut trainer["env"], (!is_chosen && spec["hostNetwork"] != true).then_some(interface));

    if hosts_sidecar_in_trainer(job) {
        trainer["resources"]["limits"][GPU_RESOURCE] = json!(job.spec.ranks_per_pod);
    } else {
        append(
            &mut spec["resourceClaims"],
            [json!({"name": CLAIM, "resourceClaimTemplateName": shared_name(job)})],
        );
        for container in [trainer, sidecar] {
            append(&mut container["resources"]["claims"], [json!({"name": CLAIM})]);
        }
    }
}

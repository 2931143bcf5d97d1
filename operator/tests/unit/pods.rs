use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{job, pod_of};

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

fn with_pod_spec(spec: Value) -> Value {
    pod_of(&job(json!({"template": {"spec": spec}})), 0)
}

#[test]
fn the_template_reaches_the_pod_with_fields_that_we_do_not_know() {
    let proxy = json!({"name": "proxy", "image": "proxy", "novel": [1.5]});
    let trainer = json!({"name": "trainer", "command": ["python", "$(SCRIPT)"], "args": ["$$5"], "novel": 1});
    let template = json!({
        "metadata": {"labels": {"team": "a", "shardkeep.dev/job": "other"}, "annotations": {"note": "b"}},
        "spec": {"novel": {"x": true}, "initContainers": [{"name": "fetch"}], "containers": [proxy, trainer]},
    });
    let pod = pod_of(&job(json!({"replicas": 4, "template": template})), 3);

    let labels = json!({"team": "a", "shardkeep.dev/job": "gpt2", "shardkeep.dev/pod-index": "3", "shardkeep.dev/generation": "1"});
    assert_eq!((&pod["metadata"]["labels"], &pod["metadata"]["annotations"]["note"]), (&labels, &json!("b")));
    let spec = &pod["spec"];
    assert_eq!((&spec["novel"], &spec["containers"][0]), (&template["spec"]["novel"], &proxy));
    assert_eq!(names(&spec["initContainers"]), ["fetch", "shardkeep-inject", "shardkeep"]);
    let wrapped = &spec["containers"][1];
    assert!(wrapped["command"].as_array().unwrap().ends_with(&[
        json!("--"),
        json!("python"),
        json!("$(SCRIPT)")
    ]));
    assert_eq!((&wrapped["args"], &wrapped["novel"]), (&trainer["args"], &trainer["novel"]));
    serde_json::from_value::<Pod>(pod).unwrap();
}

#[test]
fn only_the_sidecar_mounts_the_offload_volume_and_only_under_nvme() {
    let local = json!({"hostPath": {"path": "/mnt/nvme"}});
    for (offload, source) in [
        (json!({"device": "cpu"}), None),
        (json!({"device": "nvme"}), Some(json!({"emptyDir": {}}))),
        (json!({"device": "nvme", "volume": local}), Some(local)),
    ] {
        let template = json!({"spec": {"containers": [{"name": "trainer", "command": ["python"]}]}});
        let spec = &pod_of(&job(json!({"offload": offload, "template": template})), 0)["spec"];
        let mut volume = spec["volumes"].as_array().unwrap().last().unwrap().clone();
        let is_offload = volume.as_object_mut().unwrap().remove("name") == Some(json!("shardkeep-offload"));
        assert_eq!(is_offload.then_some(volume), source);
        let mounts = |container: &Value| names(&container["volumeMounts"]).contains(&"shardkeep-offload");
        assert_eq!((mounts(&spec["initContainers"][1]), mounts(&spec["containers"][0])), (is_offload, false));
    }
}

#[test]
fn with_the_device_plugin_the_trainers_container_takes_over_the_sidecar() {
    let env = json!([{"name": "NCCL_SOCKET_IFNAME", "value": "net1"}]);
    let trainer =
        json!({"name": "trainer", "command": ["python"], "env": env, "resources": {"limits": {"cpu": 1}}});
    let spec = json!({"device": "cuda", "ranksPerPod": 4, "template": {"spec": {"containers": [trainer]}}});
    let pod = pod_of(&job(spec), 0);
    let trainer = &pod["spec"]["containers"][0];
    assert_eq!(names(&pod["spec"]["initContainers"]), ["shardkeep-inject"]);
    assert_eq!(
        (&trainer["resources"]["limits"], &trainer["env"]),
        (&json!({"cpu": 1, "nvidia.com/gpu": 4}), &env)
    );
    let mounts = ["secret", "roster", "socket"].map(|name| format!("shardkeep-{name}"));
    assert!(
        mounts.iter().all(|mount| names(&trainer["volumeMounts"])
            .iter()
            .filter(|name| *name == mount)
            .count()
            == 1)
    );
    assert!(trainer["command"].as_array().unwrap().contains(&json!("/opt/shardkeep/bin/shardkeep-dynamic")));
    assert_eq!(pod["spec"]["tolerations"][0]["key"], "nvidia.com/gpu");
}

#[test]
fn the_trainer_gets_shared_memory_unless_it_has_its_own_and_never_the_secret() {
    let plain = with_pod_spec(json!({"containers": [{"name": "a"}]}));
    let mounts = names(&plain["spec"]["containers"][0]["volumeMounts"]);
    assert_eq!(mounts, ["shardkeep-runtime", "shardkeep-socket", "shardkeep-shm"]);
    assert_eq!(plain["spec"]["automountServiceAccountToken"], false);
    let mount = json!({"name": "mine", "mountPath": "/dev/shm/"});
    let own = with_pod_spec(json!({"containers": [{"name": "a", "volumeMounts": [mount]}]}));
    let mounts = names(&own["spec"]["containers"][0]["volumeMounts"]);
    assert_eq!(mounts, ["mine", "shardkeep-runtime", "shardkeep-socket"]);
}

#[test]
fn runtime_shapes_the_sidecar_which_is_never_root() {
    let runtime =
        json!({"image": "mine", "env": [{"name": "A", "value": "b"}], "resources": {"limits": {"cpu": 0.5}}});
    let template = json!({"spec": {"securityContext": {"runAsUser": 0}, "containers": [{"name": "a"}]}});
    let pod = pod_of(&job(json!({"runtime": runtime, "template": template})), 0);
    let sidecar = &pod["spec"]["initContainers"][1];
    for field in ["image", "env", "resources"] {
        assert_eq!(sidecar[field], runtime[field]);
    }
    assert_eq!(sidecar["securityContext"]["runAsUser"], 65532);
}

#[test]
fn fields_of_the_wrong_type_are_left_for_the_api_server() {
    let containers = json!([{"name": "a", "volumeMounts": "x"}]);
    let pod = with_pod_spec(
        json!({"volumes": 3, "initContainers": {}, "securityContext": [], "containers": containers}),
    );
    assert_eq!(pod["spec"]["volumes"], 3);
}

#[test]
fn a_hosted_sidecars_variables_replace_none_of_the_trainers() {
    let own = json!({"name": "AWS_REGION", "value": "mine"});
    let env = json!([{"name": "AWS_REGION", "valueFrom": {}}, {"name": "URL", "value": "$(AWS_REGION) $$(AWS_REGION)"}]);
    let template = json!({"spec": {"containers": [{"name": "a", "env": [own]}]}});
    let pod = pod_of(&job(json!({"device": "cuda", "runtime": {"env": env}, "template": template})), 0);
    let expected = [
        own,
        json!({"name": "SHARDKEEP_SIDECAR_AWS_REGION", "valueFrom": {}}),
        json!({"name": "SHARDKEEP_SIDECAR_URL", "value": "$(SHARDKEEP_SIDECAR_AWS_REGION) $$(AWS_REGION)"}),
    ];
    assert_eq!(pod["spec"]["containers"][0]["env"].as_array().unwrap()[..3], expected);
}

#[test]
fn a_sidecar_of_its_own_finds_the_driver_and_mounts_what_it_is_given() {
    let mount = json!({"name": "ca", "mountPath": "/ca"});
    let spec = json!({
        "device": "cuda", "gpu": {"deviceClassName": "gpu"}, "runtime": {"volumeMounts": [mount]},
        "template": {"spec": {"containers": [{"name": "a"}]}},
    });
    let sidecar = &pod_of(&job(spec), 0)["spec"]["initContainers"][1];
    assert!(sidecar["volumeMounts"].as_array().unwrap().contains(&mount));
    assert_eq!(names(&sidecar["env"]), ["LD_LIBRARY_PATH"]);
}

#[test]
fn a_guaranteed_template_stays_guaranteed() {
    let fixed = json!({"limits": {"cpu": 8, "memory": "4Gi"}, "requests": {"cpu": "8000m"}});
    let asked = json!({"requests": {"memory": "9Gi"}});
    for (resources, device, runtime, limits) in [
        (&fixed, "cpu", Value::Null, json!({"cpu": 1, "memory": "4Gi"})),
        (&fixed, "cpu", asked.clone(), json!({"cpu": 1, "memory": "9Gi"})),
        (&fixed, "cuda", asked.clone(), json!({"cpu": 1, "memory": "4Gi"})),
        (&json!({"limits": {"memory": "4Gi"}}), "cpu", asked, Value::Null),
    ] {
        let template = json!({"spec": {"containers": [{"name": "a", "resources": resources}]}});
        let pod = pod_of(
            &job(json!({"device": device, "runtime": {"resources": runtime}, "template": template})),
            0,
        );
        for added in pod["spec"]["initContainers"].as_array().unwrap() {
            assert_eq!(added["resources"]["limits"], limits);
        }
    }
}

#[test]
fn pods_with_copies_are_spread_unless_the_template_says_how() {
    for (copies, given, count) in [(0, Value::Null, 0), (1, Value::Null, 1), (1, json!([]), 0)] {
        let template = json!({"spec": {"topologySpreadConstraints": given, "containers": [{"name": "a"}]}});
        let pod = pod_of(&job(json!({"recovery": {"peerCopies": copies}, "template": template})), 0);
        assert_eq!(pod["spec"]["topologySpreadConstraints"].as_array().map_or(0, Vec::len), count);
    }
}

#[test]
fn the_manuals_rdma_and_efa_jobs_give_the_trainer_the_network_beside_its_gpus() {
    let blocks =
        include_str!("../../../docs/gpus.md").split("```yaml\n").filter_map(|rest| rest.split("```").next());
    for resource in ["rdma/rdma_shared_device_a", "vpc.amazonaws.com/efa"] {
        let shown = blocks.clone().find(|block| block.contains(resource)).unwrap();
        let manifest = format!("apiVersion: shardkeep.dev/v1alpha1\nkind: TrainingJob\n{shown}");
        let pod = pod_of(&shardkeep_crds::load(Some(manifest.as_bytes()), &[]).unwrap(), 0);
        let trainer = &pod["spec"]["containers"][0];
        let limits = &trainer["resources"]["limits"];
        assert!(limits[resource].is_number() && limits["nvidia.com/gpu"] == 8, "{limits}");
        assert_eq!(trainer["securityContext"]["capabilities"]["add"], json!(["IPC_LOCK"]));
        assert_eq!(names(&trainer["env"]).len(), 2);
    }
}

#[test]
fn the_added_containers_have_a_seccomp_profile_only_if_the_trainer_has() {
    for security in [json!({}), json!({"seccompProfile": {"type": "RuntimeDefault"}})] {
        let trainer = json!({"name": "main", "command": ["train"], "securityContext": security});
        let pod = pod_of(&job(json!({"template": {"spec": {"containers": [trainer]}}})), 0);
        for added in pod["spec"]["initContainers"].as_array().unwrap() {
            assert_eq!(added["securityContext"]["seccompProfile"], security["seccompProfile"]);
        }
    }
}

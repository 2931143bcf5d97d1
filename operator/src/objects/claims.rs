//! A pod with two volumes for one PersistentVolumeClaim never starts, and kubelet does not say why.

use serde_json::{Value, json};

/// Leaves one volume for each claim, which all of the claim's mounts then name.
pub(super) fn merge(spec: &mut Value) {
    let Some(all) = spec["volumes"].as_array().cloned() else { return };
    let mut volumes = Vec::new();
    for volume in &all {
        let claim = &volume["persistentVolumeClaim"]["claimName"];
        let same = Vec::from_iter(
            all.iter()
                .filter(|other| claim.is_string() && other["persistentVolumeClaim"]["claimName"] == *claim),
        );
        // One that can be written to, if there is any.
        let kept = same.iter().find(|other| !is_read_only(other)).or(same.first());
        match kept.filter(|kept| kept["name"] != volume["name"]) {
            Some(kept) => redirect(spec, volume, &kept["name"]),
            None => volumes.push(volume),
        }
    }
    spec["volumes"] = json!(volumes);
}

fn is_read_only(volume: &Value) -> bool {
    volume["persistentVolumeClaim"]["readOnly"] == true
}

fn redirect(spec: &mut Value, from: &Value, to: &Value) {
    for group in ["initContainers", "containers"] {
        for container in items(spec, group) {
            for field in ["volumeMounts", "volumeDevices"] {
                for mount in items(container, field).filter(|mount| mount["name"] == from["name"]) {
                    mount["name"] = to.clone();
                    if is_read_only(from) && field == "volumeMounts" {
                        mount["readOnly"] = json!(true);
                    }
                }
            }
        }
    }
}

fn items<'a>(object: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> {
    object.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}

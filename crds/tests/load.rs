//! Reading and checking manifests, as `shardkeep run` does.
#![cfg(test)]

use serde_json::{Value, json};
use shardkeep_crds::{Layout, MAX_MANIFEST_BYTES, Precision, Role, Settings, load};

const JOB: &str = "\
apiVersion: shardkeep.dev/v1alpha1
kind: TrainingJob
metadata: {name: gpt2}
spec:
  replicas: 2
  chunks:
  template:
    spec:
      fieldOfTheFuture: {a: [1, 2.5]}
      containers:
        - {name: proxy, image: proxy}
        - name: trainer
          command: [python, träin.py]
          env: [{name: A, valueFrom: {novel: true}}]
";

fn owned(overrides: &[&str]) -> Vec<String> {
    overrides.iter().map(|text| (*text).to_owned()).collect()
}

fn settings(overrides: &[&str]) -> Settings {
    load(None, &owned(overrides)).unwrap().spec.settings().unwrap()
}

fn refusal(manifest: &[u8], overrides: &[&str]) -> String {
    load(Some(manifest), &owned(overrides)).unwrap_err().to_string()
}

#[test]
fn no_file_gives_the_defaults() {
    let expected = json!({
        "replicas": 1, "ranksPerPod": 1, "device": "cpu", "precision": "fp32", "memoryBytes": null,
        "offload": {"device": "none", "parameters": false, "limitBytes": null, "slots": 4, "bufferBytes": 8 << 20},
        "chunks": {"sizeBytes": null, "cacheBytes": null, "layout": "sharded", "reduceInFp32": false},
        "axes": [{"name": "data", "role": "shard", "size": 1}],
    });
    assert_eq!(json!(settings(&[])), expected);
}

#[test]
fn overrides_set_fields_and_items() {
    let settings = settings(&[
        "replicas=3",
        "ranksPerPod=4",
        "precision=bf16",
        "chunks={layout: owner, size: 2Gi}",
        "chunks.cacheSize=1e6",
        "processGroups=[{name: outer, role: replicate}]",
        "processGroups[1].name=inner",
        "processGroups[1].size=2",
    ]);
    assert_eq!((settings.precision, settings.chunks.layout), (Precision::Bf16, Layout::Owner));
    assert_eq!((settings.chunks.size_bytes, settings.chunks.cache_bytes), (Some(2 << 30), Some(1_000_000)));
    let axes: Vec<_> = settings.axes.iter().map(|axis| (axis.role, axis.size)).collect();
    assert_eq!(axes, [(Role::Replicate, 6), (Role::Shard, 2)]);
}

#[test]
fn the_smallest_sizes_are_accepted() {
    let chunks = settings(&["chunks.size=256", "chunks.cacheSize=0"]).chunks;
    assert_eq!((chunks.size_bytes, chunks.cache_bytes), (Some(256), Some(0)));
}

#[test]
fn every_encoding_reads_like_the_clean_file() {
    let clean = load(Some(JOB.as_bytes()), &[]).unwrap();
    let windows = format!("\u{feff}{}", JOB.replace('\n', "\r\n"));
    let json = serde_json::to_string_pretty(&clean).unwrap().replace("  ", "\t");
    let variants = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        format!("---\nkind: ConfigMap\n---\n# nothing\n---\n{JOB}---\n").into_bytes(),
        format!("\u{feff}{{\"kind\": \"ConfigMap\"}}\n{json}").into_bytes(),
    ];
    for bytes in variants {
        assert_eq!(load(Some(&bytes), &[]).unwrap(), clean);
    }
}

#[test]
fn unknown_template_fields_are_kept() {
    let job = load(Some(JOB.as_bytes()), &[]).unwrap();
    let written: Value = serde_saphyr::from_str(JOB).unwrap();
    assert_eq!(json!(job.spec.template), written["spec"]["template"]);
    assert_eq!(job.spec.trainer().unwrap().command, ["python", "träin.py"]);
}

#[test]
fn bad_jobs_are_refused_with_the_field_and_the_fix() {
    let cases: Vec<Value> = serde_saphyr::from_str(include_str!("refused.yaml")).unwrap();
    for case in cases {
        let job = json!({
            "apiVersion": "shardkeep.dev/v1alpha1", "kind": "TrainingJob",
            "metadata": {"name": case["name"]}, "spec": case["spec"],
        });
        let message = refusal(job.to_string().as_bytes(), &[]);
        assert_eq!(message.lines().count(), 2, "one mistake, one complaint: {message}");
        for words in case["says"].as_array().unwrap() {
            assert!(message.contains(words.as_str().unwrap()), "{words} is not in: {message}");
        }
    }
}

#[test]
fn bad_overrides_say_what_to_write() {
    for (argument, words) in [
        ("chunks.cachesize=1", "did you mean cacheSize?"),
        ("offload.zzz=1", "the fields here are device"),
        ("replicas", "write path=value"),
        ("replicas=", "the value is missing"),
        ("replicas=[", "not YAML"),
        ("spec.replicas=2", "write replicas=2"),
        ("chunks..size=1", "write a path like"),
        ("replicas.count=1", "2 has no field count"),
        ("processGroups[3].size=1", "the next is [0]"),
        ("template.spec.containers.image=x", "name an item"),
    ] {
        let message = refusal(JOB.as_bytes(), &[argument]);
        assert!(message.contains(words), "{argument}: {message}");
    }
}

#[test]
fn files_without_exactly_one_job_are_refused() {
    let cases: [(Vec<u8>, &str); _] = [
        (vec![], "holds 0"),
        (b"- 1\n".to_vec(), "holds 0"),
        (b"kind: trainingjob\n".to_vec(), r#"holds 0; its other kinds are ["trainingjob"]"#),
        (format!("{JOB}---\n{JOB}").into_bytes(), "holds 2"),
        (JOB.replace("v1alpha1", "v1").into_bytes(), "shardkeep.dev/v1alpha1"),
        (format!("{JOB}  replicas: 3\n").into_bytes(), "duplicate"),
        (JOB.replace("{name: gpt2}", "3").into_bytes(), "metadata: Invalid value"),
        (b"[".repeat(100_000), "neither YAML nor JSON"),
        (vec![0x80], "UTF-8"),
        (vec![0xff, 0xfe, 0], "UTF-8"),
        (vec![b' '; MAX_MANIFEST_BYTES + 1], "over 3 MiB"),
    ];
    for (bytes, words) in cases {
        let message = refusal(&bytes, &[]);
        assert!(message.contains(words), "{words} is not in: {message}");
    }
}

#[test]
fn an_error_is_short_however_long_the_mistake() {
    let (keys, long) = (Value::from_iter((0..20_000).map(|n| (format!("k{n}"), 1))), "é".repeat(10_000));
    let job = |spec: Value| {
        json!({"apiVersion": "shardkeep.dev/v1alpha1", "kind": "TrainingJob", "spec": spec}).to_string()
    };
    for (manifest, overrides, words) in [
        (job(keys), vec![], "and more"),
        (job(json!({&long: 1})), vec![], "unknown field"),
        (job(json!({"replicas": long})), vec![], "must be a whole number"),
        (job(json!({"processGroups": [{"name": "a", "role": long}]})), vec![], "supported values"),
        (json!({"kind": long}).to_string(), vec![], "exactly one document"),
        (format!("a: 1\n{long}: ["), vec![], "neither YAML nor JSON"),
        (JOB.to_owned(), vec![long.as_str()], "write path=value"),
    ] {
        let message = refusal(manifest.as_bytes(), &overrides);
        assert!(message.len() < 16 << 10 && message.contains(words), "{words}: {} bytes", message.len());
    }
}

#[test]
fn a_limit_holds_in_every_spelling_and_a_misspelt_one_is_refused() {
    for text in ["2e9", "'2e9'", "'2E+9'", "'+2G'", ".002T", "2000000000000m", "1953125Ki", "1999999999.5"] {
        let found = settings(&[
            &format!("runtime.resources.limits.memory={text}"),
            &format!("offload={{device: nvme, volume: {{emptyDir: {{sizeLimit: {text}}}}}}}"),
        ]);
        assert_eq!([found.memory_bytes, found.offload.limit_bytes], [Some(2_000_000_000); 2], "{text}");
    }
    let chunks = settings(&["chunks={size: '2e6', cacheSize: 1.1G}"]).chunks;
    assert_eq!((chunks.size_bytes, chunks.cache_bytes), (Some(2_000_000), Some(1_100_000_000)));
    assert!(refusal(JOB.as_bytes(), &["runtime.resources.limits.memory=2GB"]).contains("not a quantity"));
}

#[test]
fn gpus_sum_gradients_in_fp32_unless_told_not_to() {
    for (overrides, is_wide) in [
        (&["device=cuda"][..], true),
        (&["device=cuda", "chunks.reduceInFp32=false"], false),
        (&["chunks.reduceInFp32=true"], true),
    ] {
        assert_eq!(settings(overrides).chunks.reduce_in_fp32, is_wide, "{overrides:?}");
    }
}

"""What the API server refuses and accepts."""

import json

import pytest
import yaml
from devtools.shell import ROOT, Failure

CHECK = "--dry-run=server"


def test_bad_specs_are_refused_with_the_field_and_the_fix(namespace):
    for case in yaml.safe_load((ROOT / "crds/tests/refused.yaml").read_text()):
        job = namespace.job(name=case.get("name", "job"))
        job["spec"] |= case.get("spec", {})
        with pytest.raises(Failure) as refusal:
            namespace.apply(job, CHECK)
        for words in case["says"]:
            assert words in str(refusal.value), case


def test_a_template_is_required(namespace):
    with pytest.raises(Failure, match=r"spec\.template: Required value"):
        namespace.apply(namespace.job() | {"spec": {}}, CHECK)


def test_good_specs_are_accepted_and_defaulted(namespace):
    example = namespace.kubectl(
        "apply", CHECK, "--output=json", "--filename", ROOT / "examples/gpt2/job.yaml"
    )
    spec = json.loads(example)["spec"]
    assert spec["chunks"] == {"size": "auto", "cacheSize": "auto", "layout": "sharded"}
    assert spec["processGroups"] == [{"name": "data", "role": "shard"}]
    axes = [{"name": "a", "role": "replicate", "size": 2}, {"name": "b"}, {"name": "c", "size": 2}]
    for spec in [
        {"chunks": {"size": 256, "cacheSize": 0}},
        {"chunks": {"size": "2e6", "cacheSize": "2e9"}},
        {"chunks": {"size": "2Gi", "cacheSize": "1.5Ti"}},
        {"replicas": 1024, "ranksPerPod": 16, "processGroups": axes},
    ]:
        namespace.apply(namespace.job(**spec), CHECK)


def test_a_manifest_reads_the_same_however_it_was_saved(namespace, tmp_path):
    def stored_spec(manifest: str) -> dict:
        (tmp_path / "job").write_bytes(manifest.encode())
        stored = json.loads(namespace.kubectl("apply", CHECK, "--output=json", "-f", tmp_path / "job"))
        return stored.get("items", [stored])[-1]["spec"]

    clean = (ROOT / "examples/gpt2/job.yaml").read_text()
    wanted = stored_spec(clean)
    for manifest in [
        clean.replace("\n", "\r\n"),
        "\ufeff" + clean,
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n---\n" + clean,
        json.dumps(yaml.safe_load(clean)),
    ]:
        assert stored_spec(manifest) == wanted


def test_a_null_field_takes_its_default(namespace):
    job = namespace.job(chunks={"size": None}, offload=None)
    stored = namespace.kubectl("create", CHECK, "--output=json", "--filename=-", input=json.dumps(job))
    spec = json.loads(stored)["spec"]
    assert (spec["chunks"]["size"], spec["offload"]) == ("auto", {"device": "none", "parameters": False})


def test_the_rest_of_the_spec_cannot_change_even_where_it_has_no_schema(namespace):
    job = namespace.job("-V", pod={"nodeSelector": {"no": "node"}})
    namespace.apply(job)
    namespace.kubectl("label", "trainingjob/job", "metadata=may-change")
    namespace.patch(replicas=2, suspend=True, recovery={"maxRestarts": 9}, checkpoint={"uri": "s3://b/c"})
    for change in [{"precision": "bf16"}, {"template": {"spec": {"nodeSelector": {"no": "other"}}}}]:
        with pytest.raises(Failure, match=f"spec.{next(iter(change))}: .*cannot change"):
            namespace.patch(**change)


def test_the_crds_folder_applies_as_it_is(namespace):
    namespace.kubectl("apply", CHECK, "--filename", ROOT / "crds")

"""What `shardkeep run` reads, and what it refuses."""

import ctypes.util
import json

import pytest
import yaml
from cli_harness import ROOT, python

JOB = """\
apiVersion: shardkeep.dev/v1alpha1
kind: TrainingJob
metadata: {name: hello}
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: trainer
          image: unused
          command: [sh, -c]
          args:
            - |
              echo $(WORD) $WORLD_SIZE
              echo done
          env:
            - {name: WORD, value: héllo}
"""
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"


def run(sandbox, manifest, *args, **options):
    (sandbox.folder / "job.yaml").write_bytes(manifest if isinstance(manifest, bytes) else manifest.encode())
    return sandbox.start("run", "-f", "job.yaml", *args, **options)


@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param(JOB, id="clean"),
        pytest.param(JOB.replace("\n", "\r\n"), id="crlf"),
        pytest.param(JOB.encode("utf-8-sig"), id="bom"),
        pytest.param(JOB.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(f"---\n{OTHER}---\n# nothing\n---\n{JOB}---\n", id="several-documents"),
        pytest.param(json.dumps(yaml.safe_load(JOB), indent="\t"), id="json"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(sandbox, manifest):
    lines = run(sandbox, manifest).exits(0).stdout.split("\n")
    assert sorted(lines) == ["", *(f"[rank {rank}] {text}" for rank in "01" for text in ("done", "héllo 2"))]


def test_a_dash_reads_the_manifest_from_stdin(sandbox):
    with (ROOT / "examples/gpt2/job.yaml").open() as stdin:
        command = sandbox.start("run", "-f", "-", "--", "printenv", "WORLD_SIZE", stdin=stdin)
    assert sorted(command.exits(0).stdout.splitlines()) == ["[rank 0] 2", "[rank 1] 2"]


@pytest.mark.parametrize("given_by", ["--set", "file"])
@pytest.mark.parametrize(
    ("section", "field", "value", "fix"),
    [
        ("chunks", "size", "32MB", "32Mi"),
        ("chunks", "size", "32m", "millibytes"),
        ("offload", "device", "CPU", '"cpu"'),
        ("chunks", "cacheSzie", "1Gi", "did you mean cacheSize?"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_field_and_the_fix(sandbox, given_by, section, field, value, fix):
    if given_by == "file":
        command = run(sandbox, f"{JOB}  {section}: {{{field}: {value}}}\n")
    else:
        command = run(sandbox, JOB, "--set", f"{section}.{field}={value}")
    assert f"spec.{section}.{field}" in command.exits(2).stderr
    assert fix in command.stderr
    assert command.stdout == ""
    sandbox.assert_clean()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        pytest.param(JOB.replace("name: hello", "name: " + "a" * 63), "metadata.name", id="long-name"),
        pytest.param("", "holds 0", id="empty"),
        pytest.param(f"{JOB}---\n{JOB}", "holds 2", id="two-jobs"),
        pytest.param("spec: [", "neither YAML nor JSON", id="broken"),
        pytest.param(bytes(range(256)), "not text", id="binary"),
        pytest.param(JOB + "          workingDir: /no/such\n", "workingDir, /no/such,", id="working-dir"),
    ],
)
def test_a_wrong_manifest_is_refused(sandbox, manifest, message):
    assert message in run(sandbox, manifest).exits(2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "there is nothing to run"),
        (["-f", "missing.yaml"], "cannot read missing.yaml"),
        (["-f", "/dev/zero"], "is it the right file?"),
        (["--set", "replicas", "--", "true"], "path=value"),
        (["--set", "replicas=0", "--", "true"], "spec.replicas"),
    ],
)
def test_a_wrong_command_line_is_refused(sandbox, args, message):
    assert message in sandbox.start("run", *args).exits(2).stderr


def test_the_templates_working_folder_goes_with_its_command_and_its_variables_stay(sandbox):
    (sandbox.folder / "inner").mkdir()
    manifest = JOB.replace("echo done", "pwd -P") + "          workingDir: inner\n"
    assert run(sandbox, manifest, "--set", "replicas=1").exits(0).stdout.endswith("/work/inner\n")

    typed = python("import os; print(os.environ['WORD'], os.getcwd())")
    assert (
        run(sandbox, manifest, "--set", "replicas=1", *typed).exits(0).stdout == f"héllo {sandbox.folder}\n"
    )


def test_a_value_from_the_cluster_is_taken_from_the_caller(sandbox):
    manifest = JOB.replace("value: héllo", "valueFrom: {secretKeyRef: {name: words, key: first}}")
    assert "local 2" in run(sandbox, manifest, env={"WORD": "local"}).exits(0).stdout
    assert "export WORD" in run(sandbox, manifest, "--", "true").exits(2).stderr
    run(sandbox, manifest.replace("key: first", "key: first, optional: true"), "--", "true").exits(0)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_cuda_with_no_driver_ends_at_once_with_one_sentence(sandbox):
    command = sandbox.start("run", "--set", "device=cuda", "--set", "replicas=2", *python("print(1)")).exits(
        1
    )
    assert (command.stdout, command.stderr) == (
        "",
        "shardkeep: the job failed: NoGpu: device: cuda needs the NVIDIA driver, but libcuda.so.1 is not "
        "here; run on a GPU, or set device: cpu\n",
    )

"""What a test does in its namespace, through kubectl as a user would."""

import contextlib
import json

from devtools.shell import Failure, wait_until
from devtools.trainer import TrainerImage


class Namespace:
    def __init__(self, trainer: TrainerImage, name: str) -> None:
        self.trainer, self.cluster, self.name = trainer, trainer.cluster, name

    def create(self) -> None:
        self.cluster.kubectl("create", "namespace", self.name)
        wait_until("the service account", lambda: self.kubectl("get", "serviceaccount/default"))

    def kubectl(self, *arguments: object, **options) -> str:
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def get(self, *arguments: str) -> dict:
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def apply(self, manifest: dict, *flags: str) -> str:
        return self.kubectl("apply", "--filename=-", *flags, input=json.dumps(manifest))

    def job(self, *arguments: str, name: str = "job", pod: dict | None = None, **spec) -> dict:
        """A TrainingJob whose trainers run `python *arguments`."""
        containers = [{"name": "trainer", "command": ["python"], "args": list(arguments)}]
        manifest = {
            "apiVersion": "shardkeep.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": {"name": name},
            "spec": {"template": {"spec": {"containers": containers} | (pod or {})}} | spec,
        }
        return self.trainer.adopt(manifest)

    def start_pod(self, name: str, *command: str, **spec) -> None:
        """A plain pod in the trainers' image, with the label `name`."""
        container = {"name": name, "command": list(command), "ports": spec.pop("ports", [])}
        pod = {"containers": [container], "terminationGracePeriodSeconds": 1} | spec
        pod = self.job(name=name, pod=pod)["spec"]["template"]["spec"]
        metadata = {"name": name, "labels": {"name": name}}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})

    def patch(self, **spec) -> None:
        self.kubectl("patch", "trainingjob/job", "--type=merge", "--patch", json.dumps({"spec": spec}))

    def kill(self, pod: dict, container: str, signal: str = "SIGKILL") -> None:
        statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
        [found] = [status["containerID"] for status in statuses if status["name"] == container]
        task = found.removeprefix("containerd://")
        self.cluster.ctr(pod["spec"]["nodeName"], "tasks", "kill", f"--signal={signal}", task)

    def evict(self, pod: dict) -> str:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["metadata"]["name"]},
        }
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}/eviction"
        return self.cluster.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))

    def metrics(self, pod: dict, port: int) -> str:
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}:{port}/proxy/metrics"
        return self.cluster.kubectl("get", "--raw", path, timeout=5)

    def status(self, job: str = "job") -> dict:
        return self.get(f"trainingjob/{job}").get("status", {})

    def condition(self, kind: str, job: str = "job") -> dict:
        return next((c for c in self.status(job).get("conditions", []) if c["type"] == kind), {})

    def wait_for_end(self, kind: str, job: str = "job", seconds: int = 120) -> dict:
        """Like `kubectl wait`, but the other ending fails the test at once."""
        wait_until(
            "the job to end", lambda: self.status(job).get("phase") in ("Complete", "Failed"), seconds, 1
        )
        assert self.status(job)["phase"] == kind, self.status(job)
        self.kubectl("wait", f"--for=condition={kind}", f"trainingjob/{job}", "--timeout=1m")
        return self.condition(kind, job)

    def wait_for_pending(self, words: str, job: str = "job") -> dict:
        wait_until(
            f"{words!r} in the status", lambda: words in self.condition("Running", job).get("message", "")
        )
        assert self.status(job)["phase"] == "Pending"
        return self.condition("Running", job)

    def wait_for_pods_to_stop(self) -> None:
        def stopped() -> bool:
            return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in self.pods())

        wait_until("every pod to stop", stopped)

    def wait_for_events(self, *wanted: tuple[str, str]) -> None:
        def found() -> bool:
            events = self.get("events", "--field-selector=involvedObject.kind=TrainingJob")["items"]
            return set(wanted) <= {(event["type"], event["reason"]) for event in events}

        wait_until(f"the events {wanted}", found)

    def pods(self, job: str = "job") -> list[dict]:
        """In index order."""
        pods = self.get("pods", f"--selector=shardkeep.dev/job={job}")["items"]
        return sorted(pods, key=lambda pod: int(pod["metadata"]["labels"]["shardkeep.dev/pod-index"]))

    def report(self) -> str:
        logs = ["logs", "--all-containers", "--prefix", "--tail=30", "--ignore-errors"]
        parts = []
        for command in [
            ["get", "trainingjobs,pods,events", "--output=wide"],
            [*logs, "--selector=shardkeep.dev/job"],
            [*logs, "--namespace=shardkeep", "--selector=app.kubernetes.io/name"],
        ]:
            with contextlib.suppress(Failure):
                parts.append(self.kubectl(*command))
        return "\n".join(parts)

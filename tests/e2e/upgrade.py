"""A job that runs under the last release outlives `helm upgrade`. `make test-upgrade` builds that release."""

import functools

from devtools.shell import ROOT, wait_until
from e2e_job import Job

RELEASED = ROOT / "target/released"


def test_a_job_of_the_last_release_keeps_running(namespace, operator):
    cluster, release = namespace.cluster, ["shardkeep", "--namespace=shardkeep", "--wait"]
    cluster.helm("uninstall", *release)
    cluster.kubectl("delete", "crd/trainingjobs.shardkeep.dev")
    operator.home.kubectl("delete", "secrets", "--all")
    cluster.load(RELEASED / "target/image.tar")
    cluster.helm("install", *release, RELEASED / "charts/shardkeep", "--set=image.tag=released")
    job = Job(namespace, checkpoint={"uri": "/data/job", "everySteps": 10000}).wait_for_training()
    before = [pod["metadata"]["uid"] for pod in job.pods()]

    operator.install()
    wait_until("the new operator to look", lambda: namespace.condition("Evictable"))
    job.wait_for_training()
    assert ([pod["metadata"]["uid"] for pod in job.pods()], len(job.lives())) == (before, 1)

    def images():
        return {container["image"] for pod in job.pods() for container in pod["spec"]["initContainers"]}

    job.outlives(functools.partial(job.drain, job.pods()[1]["spec"]["nodeName"]))
    assert images() == {"shardkeep:released"}

    def suspend_and_resume():
        namespace.patch(suspend=True)
        wait_until("the pods to go", lambda: not job.pods())
        namespace.patch(suspend=False)

    job.outlives(suspend_and_resume)
    assert images() == {"shardkeep:dev"}
    job.completes()
    job.assert_bits_of_an_undisturbed_run()

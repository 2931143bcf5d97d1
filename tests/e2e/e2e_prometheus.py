"""A real Prometheus in a pod, which scrapes what the chart's PodMonitors say."""

import json
import shutil
from urllib.parse import urlencode

import yaml
from devtools import tools
from devtools.shell import ROOT

CHART = ROOT / "charts/shardkeep"


def scrape_config(monitor):
    """As the Prometheus Operator would write it."""
    [endpoint], selector = monitor["spec"]["podMetricsEndpoints"], monitor["spec"]["selector"]
    labels = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    labels += [{"Exists": "{key}"}[x["operator"]].format(**x) for x in selector.get("matchExpressions", [])]
    rules = [
        {
            "source_labels": ["__meta_kubernetes_pod_container_port_name"],
            "action": "keep",
            "regex": endpoint["port"],
        },
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        *(
            {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
            for rule in endpoint.get("relabelings", [])
        ),
    ]
    pods = {"role": "pod", "selectors": [{"role": "pod", "label": ",".join(labels)}]}
    return {
        "job_name": monitor["metadata"]["name"],
        "kubernetes_sd_configs": [pods],
        "relabel_configs": rules,
    }


class Prometheus:
    def __init__(self, namespace):
        self.namespace, work = namespace, namespace.trainer.work
        shutil.copy(tools.conda_prefix("prometheus", ["prometheus"]) / "bin/prometheus", work)
        chart = namespace.cluster.helm("template", "shardkeep", CHART, "--set=podMonitor.enabled=true")
        monitors = [x for x in yaml.safe_load_all(chart) if x and x["kind"] == "PodMonitor"]
        config = {"global": {"scrape_interval": "5s"}, "scrape_configs": list(map(scrape_config, monitors))}
        (work / "prometheus.yaml").write_text(json.dumps(config))
        account = f"--serviceaccount={namespace.name}:default"
        namespace.kubectl("create", "clusterrolebinding", namespace.name, "--clusterrole=view", account)
        flags = ["--config.file=/work/prometheus.yaml", "--storage.tsdb.path=/tmp/data"]
        namespace.start_pod("prometheus", "/work/prometheus", *flags)

    def query(self, expression):
        proxy = f"/api/v1/namespaces/{self.namespace.name}/pods/prometheus:9090/proxy"
        answer = self.namespace.cluster.kubectl(
            "get", "--raw", f"{proxy}/api/v1/query?{urlencode({'query': expression})}"
        )
        return [float(series["value"][1]) for series in json.loads(answer)["data"]["result"]]

    def dashboard(self, job):
        """The values that each of its panels shows for a job."""
        variables = {"$namespace": self.namespace.name, "$trainingjob": job, "$__rate_interval": "1m"}
        shown = {}
        for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
            [expression] = [target["expr"] for target in panel["targets"]]
            for name, value in variables.items():
                expression = expression.replace(name, value)
            shown[panel["title"]] = self.query(expression)
        return shown

"""A real Prometheus scrapes as the chart's PodMonitor says, and evaluates every query that the chart ships."""

import json
import math
import os
import re
import subprocess

import httpx
import pytest
from ruamel.yaml import YAML

from e2e.cluster.kube import wait_for
from e2e.cluster.pools import MODEL, Pool, simulated
from e2e.cluster.test_chart import objects
from e2e.cluster.traffic import SteadyLoad
from e2e.cluster.workstation import doctor, unpassed

pytestmark = pytest.mark.timeout(600)

ADDRESS = "127.0.0.1:9090"  # in the node's own network


def scrape_configs(monitor, namespace):
    """What the Prometheus Operator makes of a PodMonitor."""

    def keep(label, regex):
        return {"action": "keep", "source_labels": [f"__meta_kubernetes_{label}"], "regex": regex}

    [selected] = monitor["selector"]["matchExpressions"]
    assert selected["operator"] == "Exists"
    standard = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    for endpoint in monitor["podMetricsEndpoints"]:
        own = [{re.sub("L", "_l", key): value for key, value in rule.items()} for rule in endpoint["relabelings"]]
        yield {
            "job_name": endpoint["port"],
            "scrape_interval": endpoint["interval"],
            "kubernetes_sd_configs": [
                {"role": "pod", "kubeconfig_file": os.environ["KUBECONFIG"], "namespaces": {"names": [namespace]}}
            ],
            "relabel_configs": [
                keep("pod_labelpresent_" + re.sub(r"\W", "_", selected["key"]), "true"),
                keep("pod_container_port_name", endpoint["port"]),
                *({"source_labels": [f"__meta_kubernetes_{at}"], "target_label": to} for to, at in standard.items()),
                *own,
            ],
        }


def ask(path, **params):
    reply = httpx.get(f"http://{ADDRESS}/api/v1/{path}", params=params, timeout=30, trust_env=False).json()
    assert reply["status"] == "success", (params, reply)
    return reply["data"]


def query(expression):
    return ask("query", query=expression)["result"]


def has_numbers(expression):
    return any(math.isfinite(float(series["value"][1])) for series in query(expression))


@pytest.fixture(scope="module")
def shipped():
    enabled = {"enabled": True}
    return objects(podMonitor=enabled | {"interval": "1s"}, alerts=enabled, dashboard=enabled)


@pytest.fixture(scope="module")
def pool(module_namespace, node, shipped, tmp_path_factory):
    """Sidecar routers and a prefill engine of two pods, under load. The pool `empty` has a router Deployment."""
    directory = tmp_path_factory.mktemp("prometheus")
    config = {
        "rule_files": ["rules.json"],
        "scrape_configs": list(scrape_configs(shipped["PodMonitor"]["spec"], module_namespace.name)),
    }
    YAML().dump(config, directory / "prometheus.yml")
    (directory / "rules.json").write_text(json.dumps(shipped["PrometheusRule"]["spec"]))
    spec = simulated(router={"mode": "Sidecar"}, prefill={"nodes": 2, "tensorParallel": 2}, decode={"replicas": 2})
    spec["objectives"] = {"ttft": "30s", "tpot": "1s"}  # which a busy test machine can meet
    pool = Pool.create(module_namespace, "watched", spec)
    Pool.create(module_namespace, "empty", simulated(replicas=0))
    with subprocess.Popen(["prometheus", "--web.listen-address", ADDRESS, "--log.level=warn"], cwd=directory) as server:
        try:
            pool.settle()
            with SteadyLoad(module_namespace.url("watched"), MODEL, streams=2, max_tokens=10):
                wait_for(lambda: query("count(up == 1) == 6 and count(up) == 6"), "3 engines and 3 routers to be up")
            yield pool
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def alerts(shipped):
    return {rule["alert"]: rule["expr"] for rule in shipped["PrometheusRule"]["spec"]["groups"][0]["rules"]}


def test_every_panel_has_figures(pool, shipped):
    dashboard = json.loads(shipped["ConfigMap"]["data"]["baton.json"])
    variables = {"$namespace": pool.namespace.name, "$pool": pool.name, "$__rate_interval": "1m"}

    def filled(text):
        return re.sub(r"\$\w+", lambda variable: variables[variable[0]], text)

    with SteadyLoad(pool.namespace.url(pool.name), MODEL, streams=2, max_tokens=10):
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            expression = filled(target["expr"])
            wait_for(lambda expression=expression: has_numbers(expression), expression, 30)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= query(expression)[0]["metric"].keys()
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        assert variables[f"${label}"] in ask(f"label/{label}/values", **{"match[]": selector})


def test_every_alert_loads_reads_metrics_that_exist_and_is_quiet_on_a_healthy_pool(pool, alerts):
    assert {rule["name"] for group in ask("rules")["groups"] for rule in group["rules"]} == alerts.keys()
    for name, expression in alerts.items():
        selectors = re.findall(r"\b(baton_\w+|vllm:\w+|up)\b({[^}]*})?", expression)
        assert selectors
        for metric, labels in selectors:
            # These two label values appear only with the fault.
            assert query(metric if re.search("outcome|down", labels) else metric + labels), (name, metric)
        if (
            name != "BatonQueueBacklog"
        ):  # a request may be seen in the queue: the alert waits 15 minutes for that reason
            wait_for(lambda expression=expression: not query(expression), f"{name} to be quiet", 30)


def test_the_doctor_finds_its_way_among_sidecars_and_workers(pool):
    checks = doctor(pool.namespace, pool.name)
    assert list(unpassed(checks)) == ["layout", "transfer speed"], checks
    assert "2 on prefill and 1 on decode, and the model's config.json was not found" in checks["layout"]


def test_draining_a_role_and_then_the_other_raises_alerts(pool, alerts):
    drain = "annotate", "pods", "baton.dev/drain=true", "--selector"
    with SteadyLoad(pool.namespace.url(pool.name), MODEL, streams=2, max_tokens=2):
        pool.namespace.kubectl(*drain, "baton.dev/role=prefill")
        wait_for(lambda: query(alerts["BatonServingWhole"]), "the alert on fallbacks")
    pool.namespace.kubectl(*drain, "baton.dev/role=decode")
    [alert] = wait_for(lambda: query(alerts["BatonNoEngineReady"]), "the alert on engines")
    assert alert["metric"] == {"namespace": pool.namespace.name, "pool": pool.name}

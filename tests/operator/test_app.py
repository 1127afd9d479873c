"""`baton operator` as a process, against an API server that holds nothing. The cluster tests do the rest."""

import asyncio
import json
import os
import sys

from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_operator.kinds import CHILDREN, RESOURCES


def discovery():
    """The documents from which kopf learns what the server has, by path."""
    served = [*RESOURCES.items(), ("Namespace", ("v1", "namespaces"))]
    documents = {"/api": {"versions": ["v1"]}, "/apis": {"groups": []}, "/version": {}}
    for api_version in {api_version for _, (api_version, _) in served}:
        group, _, version = api_version.rpartition("/")
        resources = [
            {"name": plural, "singularName": "", "kind": kind, "namespaced": True, "verbs": ["list", "watch"]}
            for kind, (each, plural) in served
            if each == api_version
        ]
        documents[f"/apis/{api_version}" if group else "/api/v1"] = {"resources": resources}
        if group:
            versions = {"versions": [{"version": version}], "preferredVersion": {"version": version}}
            documents["/apis"]["groups"].append({"name": group, **versions})
    return documents


async def test_it_watches_only_labelled_objects_in_the_chosen_namespaces_that_it_may_read(tmp_path):
    watches, paths, reconciled = {}, [], asyncio.Event()

    async def answer(request):
        paths.append(request.path)
        if request.path in discovery():
            return web.json_response(discovery()[request.path])
        if "/namespaces/ours/" not in request.path:
            return web.json_response({"message": "forbidden"}, status=403)
        if request.path.endswith("/inferencepools/p"):
            reconciled.set()
            return web.json_response({"message": "not found"}, status=404)
        if "watch" in request.query:
            watches[request.path.rpartition("/")[2]] = request.query
            await asyncio.Future()
        pod = {"metadata": {"name": "p-decode-0", "namespace": "ours", "uid": "1", "labels": {"baton.dev/pool": "p"}}}
        items = [pod] if request.path.endswith("/pods") else []
        return web.json_response({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items})

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app) as server:
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        command = ["-m", "baton", "operator", "--image=baton", "--namespace=ours", "--namespace=gone"]
        env = {"PATH": os.environ["PATH"], "KUBECONFIG": str(tmp_path / "kubeconfig")}
        operator = await asyncio.create_subprocess_exec(sys.executable, *command, env=env)
        try:
            while operator.returncode is None and not (len(watches) == len(CHILDREN) + 2 and reconciled.is_set()):
                await asyncio.sleep(0.05)
        finally:
            operator.terminate()
            assert await operator.wait() == 0

    assert "labelSelector" not in watches.pop("inferencepools")
    assert {(query["labelSelector"], query["timeoutSeconds"]) for query in watches.values()} == {
        ("baton.dev/pool", "300")
    }
    refused = {path for path in paths if path not in discovery() and "/namespaces/ours/" not in path}
    assert refused == {"/apis/baton.dev/v1alpha1/namespaces/gone/inferencepools"}

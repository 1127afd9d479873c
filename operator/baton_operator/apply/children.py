"""Brings a pool's objects to what they should be, touching none that is not the pool's and writing only on change."""

import hashlib
import json
from collections.abc import Sequence

from baton_core.pool.spec import InferencePool
from baton_operator.cluster import FIELD_MANAGER, ApiError, Cluster
from baton_operator.events import Event
from baton_operator.kinds import Object
from baton_operator.manifests.overlay import merge
from baton_operator.observe.observation import Observation, owns
from baton_operator.observe.problems import Problem

Key = tuple[str, str]  # kind and name


class Children:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # The API server fills in and rewrites what it is given, so an object is compared with what it last became.
        self._applied: dict[Key, tuple[str, str]] = {}

    async def sync(
        self, pool: InferencePool, wanted: Sequence[Object], seen: Observation, events: list[Event]
    ) -> list[Problem]:
        """Updates `seen` as it goes. Returns the obstacles; while there is one, it deletes nothing."""
        manifests = {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in wanted}
        for kind, name in [key for key in manifests if key not in seen.children]:
            if existing := await self._cluster.get(kind, pool.metadata.namespace, name):
                if not owns(pool, existing):
                    message = f"the {kind} {name} exists and is not this pool's: delete it, or rename the pool"
                    return [Problem("NameConflict", message)]
                seen.children[kind, name] = existing
        refused: dict[Key, Problem] = {}
        for key, manifest in manifests.items():
            unguarded = any(kind == "NetworkPolicy" for kind, _ in refused)
            if unguarded and key[0] == "StatefulSet" and key not in seen.children:
                continue  # its engines would be open to the whole cluster
            try:
                seen.children[key] = await self._apply(key, manifest, seen.children.get(key), events)
            except ApiError as error:
                if error.status not in (400, 403, 422) and "failed to create typed patch" not in str(error):
                    raise
                refused[key] = Problem("Refused", f"the API server refused the {key[0]} {key[1]}: {error}")
        for key in () if refused else seen.children.keys() - manifests.keys():
            await self._cluster.delete(seen.children.pop(key))
            self._applied.pop(key, None)
        return list(refused.values())

    async def _apply(self, key: Key, manifest: Object, live: Object | None, events: list[Event]) -> Object:
        wanted, before = _digest(manifest), _digest(live) if live else None
        last_wanted, last_result = self._applied.get(key, (None, None))
        if live and (wanted, before) == (last_wanted, last_result):
            return live
        if live and (owners := _claim_edits(live)):
            version = live["metadata"]["resourceVersion"]
            await self._cluster.patch(live, {"metadata": {"managedFields": owners, "resourceVersion": version}})
        result = await self._cluster.apply(manifest)
        self._applied[key] = wanted, _digest(result)
        if last_result not in (None, before) and _digest(result) != before:
            what = f"changed by {_editors(live)}" if live else "deleted"
            events.append(Event("Warning", "Restored", f"the {key[0]} {key[1]} was {what}; change the pool instead"))
        return result


def _digest(manifest: Object) -> str:
    metadata = {key: manifest["metadata"].get(key) for key in ("uid", "labels", "annotations")}
    content = {**manifest, "metadata": metadata, "status": None}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _editors(live: Object) -> str:
    entries = [entry for entry in live["metadata"].get("managedFields", []) if entry.get("subresource") != "status"]
    return " or ".join(sorted({entry["manager"] for entry in entries} - {FIELD_MANAGER})) or "someone else"


def _claim_edits(live: Object) -> list[Object] | None:
    """The object's field owners, with what was set by kubectl given to Baton, or None if there is no such field.

    An apply removes only its own manager's fields, so it would not undo `kubectl set env`. Labels and annotations stay,
    which lets `kubectl rollout restart` work on the router, and so does whatever another controller added.
    """
    entries = live["metadata"].get("managedFields", [])
    own = next((entry for entry in entries if entry["manager"] == FIELD_MANAGER), None)
    edits = [
        entry
        for entry in entries
        if entry["manager"].startswith("kubectl") and not entry.get("subresource") and _content(entry["fieldsV1"])
    ]
    if not (own and edits):
        return None
    fields = own["fieldsV1"]
    for edit in edits:
        fields = merge(fields, _content(edit["fieldsV1"]))
    return [{**own, "fieldsV1": fields}, *(entry for entry in entries if entry is not own and entry not in edits)]


def _content(fields: Object) -> Object:
    kept = {key: _content(value) for key, value in fields.items() if key != "f:metadata"}
    return {key: value for key, value in kept.items() if value or not fields[key]}

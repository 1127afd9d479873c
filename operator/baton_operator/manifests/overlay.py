"""Lays a user's `podTemplate` over one of Baton's."""

from typing import Any

from baton_core.names import GROUP
from baton_operator.kinds import Object

# Items of these lists are matched by a key, and any other list is replaced whole.
_MERGED_BY = {"containers": "name", "initContainers": "name"}
_REPLACED_BY = {
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "ports": "name",
    "volumeMounts": "mountPath",
}
_EXTENDED = {"tolerations", "schedulingGates", "add"}
# A probe or hook has exactly one of these.
_HANDLERS = {"exec", "httpGet", "tcpSocket", "grpc", "sleep"}


def overlaid(template: Object, *overlays: Object | None) -> Object:
    """The template with each overlay in turn, but with Baton's own labels and ports as they were."""
    own: Object = {"metadata": {"labels": template["metadata"]["labels"]}, "spec": {}}
    for field in _MERGED_BY.keys() & template["spec"].keys():
        own["spec"][field] = [{"name": each["name"], "ports": each["ports"]} for each in template["spec"][field]]
    for overlay in filter(None, overlays):
        template = merge(merge(template, overlay), own)
    labels = template["metadata"]["labels"]
    labels = {key: labels[key] for key in labels if key in own["metadata"]["labels"] or not key.startswith(f"{GROUP}/")}
    return {**template, "metadata": {**template["metadata"], "labels": labels}}


def merge(under: Any, over: Any, field: str = "") -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        if _HANDLERS & over.keys():
            under = {key: value for key, value in under.items() if key in over or key not in _HANDLERS}
        return under | {key: merge(under.get(key), value, key) for key, value in over.items() if value is not None}
    if isinstance(under, list) and isinstance(over, list):
        if field in _EXTENDED:
            return [*under, *(item for item in over if item not in under)]
        if key := (_MERGED_BY | _REPLACED_BY).get(field):
            return _merge_items(under, over, key, deep=field in _MERGED_BY)
    return over


def _merge_items(under: list[Any], over: list[Any], key: str, *, deep: bool) -> list[Any]:
    items = list(under)
    for item in over:
        known = [each.get(key) if isinstance(each, dict) else None for each in items]
        if isinstance(item, dict) and item.get(key) and item[key] in known:
            place = known.index(item[key])
            items[place] = merge(items[place], item) if deep else item
        else:
            items.append(item)
    return items

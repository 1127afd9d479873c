"""Lays a user's `podTemplate` over one of Baton's."""

from typing import Any

from baton_core.errors import InputError
from baton_core.pool.names import GROUP
from baton_operator.kinds import Object

# Items of these lists are matched by a key. Any other list is extended if it is named below, or else replaced.
_MERGED_BY = {"containers": "name", "initContainers": "name"}
_REPLACED_BY = dict.fromkeys(["env", "volumes", "imagePullSecrets", "ports"], "name") | {"volumeMounts": "mountPath"}
_EXTENDED = {"tolerations", "schedulingGates", "add"}
# A probe or hook has exactly one of these.
_HANDLERS = {"exec", "httpGet", "tcpSocket", "grpc", "sleep"}


def overlaid(template: Object, **overlays: Object | None) -> Object:
    """The template under each overlay in turn, with Baton's own labels and ports as they were.

    Each overlay is named for the part of the spec that it comes from.
    """
    own: Object = {"metadata": {"labels": template["metadata"]["labels"]}, "spec": {}}
    for field in _MERGED_BY.keys() & template["spec"].keys():
        own["spec"][field] = [{"name": each["name"], "ports": each["ports"]} for each in template["spec"][field]]
    for part, overlay in overlays.items():
        template = merge(template, overlay or {}, f"spec.{part}.podTemplate")
        template = merge(template, own)
    labels = template["metadata"]["labels"]
    labels = {key: labels[key] for key in labels if key in own["metadata"]["labels"] or not key.startswith(f"{GROUP}/")}
    return {**template, "metadata": {**template["metadata"], "labels": labels}}


def merge(under: Any, over: Any, path: str = "podTemplate") -> Any:
    """Changes neither. `path` is for the error when the two have different shapes."""
    if under is not None and _shape(under) != _shape(over):
        raise InputError(f"{path}: must be {_shape(under)}")
    if isinstance(under, dict):
        if _HANDLERS & over.keys():
            under = {key: value for key, value in under.items() if key in over or key not in _HANDLERS}
        given = {key: value for key, value in over.items() if value is not None}
        return under | {key: merge(under.get(key), value, f"{path}.{key}") for key, value in given.items()}
    if isinstance(under, list):
        return _merge_lists(under, over, path)
    return over


def _merge_lists(under: list[Any], over: list[Any], path: str) -> list[Any]:
    field = path.rpartition(".")[2]
    if field in _EXTENDED:
        return [*under, *(item for item in over if item not in under)]
    key = (_MERGED_BY | _REPLACED_BY).get(field)
    if key is None:
        return over
    items = list(under)
    for index, item in enumerate(over):
        if not isinstance(item, dict):
            raise InputError(f"{path}[{index}]: must be a mapping of fields")
        known = [isinstance(each, dict) and each.get(key) for each in items]
        if item.get(key) and item[key] in known:
            place = known.index(item[key])
            items[place] = merge(items[place], item, f"{path}[{index}]") if field in _MERGED_BY else item
        else:
            items.append(item)
    return items


def _shape(value: object) -> str:
    if isinstance(value, dict):
        return "a mapping of fields"
    return "a list" if isinstance(value, list) else "one value"

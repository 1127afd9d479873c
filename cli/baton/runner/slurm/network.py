"""The addresses and ports of a job's nodes."""

import socket
from collections.abc import Mapping

from baton_core.addresses import is_loopback
from baton_core.errors import BatonError

_DIAL_SECONDS = 5.0
_ANY_PORT = 9


def addresses(hosts: Mapping[str, str]) -> dict[str, str]:
    """The IPv4 address at which the other nodes reach each, from its name or address in Slurm."""
    found = {node: _resolve(node, host) for node, host in hosts.items()}
    others = [address for address in found.values() if not is_loopback(address)]
    if not others:
        return found
    # Debian and Ubuntu resolve a machine's own name to loopback.
    return {node: _own_address(others[0]) if is_loopback(address) else address for node, address in found.items()}


def is_free(node: str, address: str, port: int) -> bool:
    """Other jobs may share the node, and only a dial can tell from here what they listen on."""
    try:
        socket.create_connection((address, port), _DIAL_SECONDS).close()
    except ConnectionRefusedError:
        return True
    except OSError as error:
        cause = error.strerror or error
        raise BatonError(f"cannot reach port {port} of node {node} at {address} from here: {cause}") from None
    return False


def _resolve(node: str, host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise BatonError(f"cannot find an IPv4 address for node {node} ({host}): {error.strerror}") from None


def _own_address(peer: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((peer, _ANY_PORT))  # this only chooses a route
        return str(unused.getsockname()[0])

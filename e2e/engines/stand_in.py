"""A `vllm` that runs Baton's command line with one change: the offloading connector becomes a stand-in."""

import shutil
import sys
from pathlib import Path

SCRIPT = """\
#!{python}
import json, os, sys

args = sys.argv[1:]
index = args.index("--kv-transfer-config") + 1
config = json.loads(args[index])
[tier] = (c for c in config["kv_connector_extra_config"]["connectors"] if c["kv_connector"] == "OffloadingConnector")
tier.update(kv_connector="StandInConnector", kv_connector_module_path="stand_in_connector")
tier["kv_connector_extra_config"]["shared_storage_path"] = {store!r}
args[index] = json.dumps(config)
os.environ["PYTHONPATH"] = os.path.dirname(__file__)
os.environ["PATH"] = os.path.dirname({vllm!r}) + os.pathsep + os.environ["PATH"]
os.execv({vllm!r}, [{vllm!r}, *args])
"""


def write_vllm(vllm, directory, store):
    """Returns its path. All engines keep their tier in the folder `store`, from when a test makes it."""
    shutil.copy(Path(__file__).with_name("stand_in_connector.py"), directory)
    path = directory / "vllm"
    path.write_text(SCRIPT.format(python=sys.executable, vllm=str(vllm), store=str(store)))
    path.chmod(0o755)
    return path

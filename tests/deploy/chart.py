"""Renders the chart. Nothing here asks a cluster."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.needs import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
SERVER = {"image": "server", "ram": "50GB", "nodeSelector": {"gpu": "yes"}}
ENGINE = {"enabled": True, "image": "engine", "model": "Qwen/Qwen3-8B"}


class RefusedError(Exception):
    pass


def helm(*words, values):
    command = [program("helm"), *map(str, words), "--values", "-"]
    variables = os.environ | {"KUBECONFIG": os.devnull}
    done = subprocess.run(
        command, input=json.dumps(values), env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RefusedError(done.stdout + done.stderr)
    return done


def render(release="kvtier", server=None, **values):
    """The objects by kind. `server` is added to the least that the chart accepts."""
    values["server"] = SERVER | (server or {})
    objects = yaml.load_all(
        helm("template", release, CHART, values=values).stdout, yaml.CSafeLoader
    )
    return {each["kind"]: each for each in objects}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


def command_of(container):
    """As the kubelet would start it."""
    return [_expanded(word, container) for word in container["command"] + container["args"]]


def variables_of(container, secrets=None):
    variables = {}
    for each in container.get("env", ()):
        if "value" in each:
            variables[each["name"]] = each["value"]
        else:
            source = each["valueFrom"]["secretKeyRef"]
            variables[each["name"]] = secrets[source["name"]][source["key"]]
    return variables


def _expanded(word, container):
    known = {each["name"]: each.get("value") for each in container.get("env", ())}
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: known.get(found[1], found[0]) if found[1] else "$", word
    )

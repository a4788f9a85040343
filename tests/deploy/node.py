"""Starts rendered containers as local processes, with their users, on a network of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

from kvtier.tools.harness.processes import Process
from kvtier.tools.harness.server import CacheServer
from tests.deploy.chart import command_of, container_of, pod_of, variables_of

# So that any user can run this Python, wherever it is installed. It allows no write or connection.
_MAY_READ = "dac_read_search"


class Node:
    """`root` stands for the node's /. A mount is a change of the paths in a command."""

    def __init__(self, root):
        self.root = root

    def path(self, on_node):
        return self.root / on_node.lstrip("/")

    def mounted(self, pod, container, text):
        host_paths = {each["name"]: each.get("hostPath") for each in pod["volumes"]}
        folders = {}
        for mount in container["volumeMounts"]:
            if host_path := host_paths[mount["name"]]:
                folders[mount["mountPath"]] = folder = self.path(host_path["path"])
                if host_path["type"] == "DirectoryOrCreate":
                    folder.mkdir(0o755, parents=True, exist_ok=True)
                assert folder.is_dir(), "the kubelet would not start this pod"
        return re.sub("|".join(folders), lambda found: str(folders[found[0]]), text)

    def command(self, pod, container):
        return [self.mounted(pod, container, word) for word in command_of(container)]

    def server(self, daemon_set, secrets):
        """Runs the pod's init container, and gives its server, which is yet to be started."""
        pod, container = pod_of(daemon_set), container_of(daemon_set)
        for init in pod["initContainers"]:
            subprocess.run([*_as_user_of(init), *self.command(pod, init)], check=True)
        variables = variables_of(container, secrets)
        variables = {name: self.mounted(pod, container, each) for name, each in variables.items()}
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = [*_as_user_of(container), *self.command(pod, container)]
        return _Server(command, container, self.root / "server.log", variables)


class _Server(CacheServer):
    def __init__(self, command, container, log, variables):
        Process.__init__(self, command, container["ports"][0]["containerPort"], log, variables)
        self.socket = Path(variables["KVTIER_SOCKET"])
        self.health_path = container["startupProbe"]["httpGet"]["path"]
        self.headers = {"Authorization": f"Bearer {variables['KVTIER_HTTP_TOKEN']}"}


def as_user(user, group, groups=(), capabilities=()):
    """The words to put before a command."""
    allowed = "".join(f",+{name.lower()}" for name in (*capabilities, _MAY_READ))
    words = ["setpriv", f"--reuid={user}", f"--regid={group}", f"--bounding-set=-all{allowed}"]
    words += [f"--inh-caps=+{_MAY_READ}", f"--ambient-caps=+{_MAY_READ}"]
    return [*words, f"--groups={','.join(map(str, (group, *groups)))}"]


def _as_user_of(container):
    context = container["securityContext"]
    user, group = context["runAsUser"], context.get("runAsGroup", 0)
    return as_user(user, group, capabilities=context["capabilities"]["add"])

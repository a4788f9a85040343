"""Real remote stores on loopback. Entering a `with` block starts one in the folder given.

Each has `url` for --remote, and `env` for the server. `kill()` ends it, `start()` brings it back
on the same address, and `freeze()` leaves its connections open and unanswered until `thaw()`.
`names`, `get`, `put` and `delete` reach its entries without going through kvtier.
"""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import pytest
import valkey
from obstore.exceptions import BaseError
from obstore.store import S3Store

from kvtier.tools.harness.processes import HOST, Process, free_port, wait_until
from tests.support import needs
from tests.support.freezing import freeze
from tests.support.needs import program
from tests.support.network import Network

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Store:
    network = None  # one of its own, which its clients have to enter

    def __init__(self, url, processes, env=None):
        self.url, self.processes, self.env = url, processes, env or {}

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()

    def start(self):
        for process in self.processes:
            process.start()
        wait_until(self._answers, f"{self.processes[0].log} to say that it is ready", 60)
        return self

    def kill(self):
        for process in self.processes:
            process.kill()

    def freeze(self):
        for process in self.processes:
            freeze(process)

    def thaw(self):
        for process in self.processes:
            os.kill(process.pid, signal.SIGCONT)

    def _answers(self):
        for process in self.processes:
            process.check_alive()
        with suppress(OSError, valkey.ValkeyError, BaseError):
            return self._is_ready()
        return False


class Valkey(Store):
    """It saves nothing, so it starts again empty. `clients` has one for each node."""

    nodes = 1

    def __init__(self, folder, password=None, tls=False, named=f"IP:{HOST}"):
        folder.mkdir(parents=True, exist_ok=True)
        self.ports = [free_port() for _ in range(self.nodes)]
        common = [program("valkey-server"), "--bind", HOST, "--dir", str(folder), "--save", ""]
        common += ["--requirepass", password] if password else []
        options, query = {"password": password}, ""
        if tls:
            certificate, key = _self_signed(folder, named)
            common += ["--port", "0", "--tls-auth-clients", "no", "--tls-cluster", "yes"]
            common += ["--tls-cert-file", certificate, "--tls-key-file", key]
            common += ["--tls-ca-cert-file", certificate]
            options |= {"ssl": True, "ssl_ca_certs": certificate, "ssl_check_hostname": False}
            query = f"?ssl_ca_certs={certificate}"
        processes = [
            Process(
                [*common, "--tls-port" if tls else "--port", str(port), *self._flags(port)],
                port,
                folder / f"valkey-{port}.log",
            )
            for port in self.ports
        ]
        self.clients = [valkey.Valkey(HOST, port, **options) for port in self.ports]
        login = f":{quote(password, safe='')}@" if password else ""
        super().__init__(f"valkey{'s' * tls}://{login}{HOST}:{self.ports[0]}{query}", processes)

    def names(self):
        return sorted(name.decode() for client in self.clients for name in client.scan_iter())

    def get(self, name):
        return self.command("GET", name)

    def put(self, name, value):
        self.command("SET", name, value)

    def delete(self, name):
        self.command("DEL", name)

    def command(self, *words):
        """Run it on the node that has its key."""
        for client in self.clients[:-1]:
            try:
                return client.execute_command(*words)
            except valkey.ResponseError as error:
                if "MOVED" not in str(error):
                    raise
        return self.clients[-1].execute_command(*words)

    def _flags(self, port):
        return []

    def _is_ready(self):
        return self.clients[0].ping()


class Cluster(Valkey):
    """Primaries, with no replicas."""

    def __init__(self, folder, *arguments, nodes=3, **options):
        self.nodes, self._bus_ports, self._formed = nodes, {}, False
        super().__init__(folder, *arguments, **options)

    def _flags(self, port):
        self._bus_ports[port] = bus = free_port()
        flags = f"--cluster-enabled yes --cluster-port {bus} --cluster-config-file {port}.conf"
        return [*flags.split(), "--cluster-ping-interval", "500"]

    def _is_ready(self):
        if not self._formed and all(client.ping() for client in self.clients):
            for n, client in enumerate(self.clients):
                slots = 16384 * n // self.nodes, 16384 * (n + 1) // self.nodes - 1
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            for n, client in enumerate(self.clients):
                for port in self.ports[:n]:
                    client.execute_command("CLUSTER", "MEET", HOST, port, self._bus_ports[port])
            self._formed = True
        return all(
            b"cluster_state:ok" in c.execute_command("CLUSTER", "INFO") for c in self.clients
        )


class S3(Store):
    """SeaweedFS with one bucket. Names are relative to the bucket; kvtier's begin with `cache/`."""

    KEY, READER, SECRET = "kvtier-test-key", "kvtier-test-reader", "kvtier-test-secret"

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": self.KEY, "secretKey": self.SECRET}]
        admin = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        credentials = [{"accessKey": self.READER, "secretKey": self.SECRET}]
        reader = {"name": "reader", "credentials": credentials, "actions": ["Read", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [admin, reader]}))
        services = ("master", "volume", "filer", "s3")
        ports = {f"{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")}
        flags = ports | {
            "dir": folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        command = [program("weed"), "-logtostderr", "server"]
        command += [f"-{flag}={value}" for flag, value in flags.items()]
        self._ports = ports
        self.endpoint = f"http://{HOST}:{ports['s3.port']}"
        self.client = S3Store(
            "bucket",
            endpoint=self.endpoint,
            access_key_id=self.KEY,
            secret_access_key=self.SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        super().__init__(
            f"s3://bucket/cache?endpoint={self.endpoint}",
            [Process(command, ports["s3.port"], folder / "weed.log")],
            {"AWS_ACCESS_KEY_ID": self.KEY, "AWS_SECRET_ACCESS_KEY": self.SECRET, "NO_PROXY": HOST},
        )

    def kill(self):
        super().kill()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def names(self):
        return sorted(entry["path"] for entry in self.client.list().collect())

    def get(self, name):
        return bytes(self.client.get(name).bytes())

    def put(self, name, value):
        self.client.put(name, value)

    def delete(self, name):
        self.client.delete(name)

    def _is_ready(self):
        # To SeaweedFS a bucket is a folder of its filer's.
        bucket = f"http://{HOST}:{self._ports['filer.port']}/buckets/bucket/"
        with suppress(urllib.error.HTTPError):
            _direct.open(urllib.request.Request(bucket, method="POST"), timeout=5).close()
        self.put("ready", bytes(4096))
        self.delete("ready")
        return True


class Mooncake(Store):
    """A master, and a node that lends RAM. The node is also the tests' way to the entries."""

    def __init__(self, folder, lend=256 << 20, *flags):
        if (package := find_spec("mooncake")) is None:
            if sys.version_info >= (3, 14):
                pytest.skip("Mooncake has no build for this Python")
            needs.lacking("Mooncake is not installed")
        self.network = Network()
        port, metrics_port, node_port = free_port(), free_port(), free_port()
        command = [str(Path(package.origin).with_name("mooncake_master"))]
        command += [f"--rpc_address={HOST}", f"--rpc_port={port}", "--rpc_thread_num=2"]
        command += [f"--metrics_host={HOST}", f"--metrics_port={metrics_port}"]
        command += ["--enable_metric_reporting=false", "--client_ttl=3", *flags]
        self.master = Process(command, metrics_port, folder / "master.log")
        command = [sys.executable, str(Path(__file__).with_name("mooncake_node.py"))]
        command += [f"{HOST}:{port}", str(lend), str(node_port)]
        self.lender = Process(command, node_port, folder / "node.log")
        super().__init__(f"mooncake://{HOST}:{port}", [self.master, self.lender])

    def start(self):
        with self.network.entered():
            self.master.start().wait()
            return super().start()

    def names(self):
        names = self.master.call("/get_all_keys").splitlines()
        return sorted(name for name in names if ":swept@" not in name)

    def get(self, name):
        return self._ask("GET", name)

    def put(self, name, value):
        self.delete(name)
        self._ask("PUT", name, value)

    def delete(self, name):
        self._ask("DELETE", name)

    def _ask(self, method, name, body=None):
        request = urllib.request.Request(f"{self.lender.url}/{quote(name)}", body, method=method)
        with _direct.open(request, timeout=30) as reply:
            return reply.read()

    def _is_ready(self):
        return self._ask("GET", "health") == b""


class Directory(Store):
    """A plain folder, which cannot be killed. Names are relative to it."""

    def __init__(self, folder, processes=()):
        self.folder = folder / "shared files"
        self.folder.mkdir(parents=True)
        url = self.folder.as_uri()
        super().__init__(url, list(processes), {"KVTIER_REMOTE_SIZE": "1GB"})

    def start(self):
        return self

    def names(self):
        paths = (Path(top, name) for top, _, names in os.walk(self.folder) for name in names)
        return sorted(str(path.relative_to(self.folder)) for path in paths if path.name != "swept")

    def get(self, name):
        return (self.folder / name).read_bytes()

    def put(self, name, value):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(value)

    def delete(self, name):
        (self.folder / name).unlink()


class Mount(Directory):
    """That folder, as a FUSE file system. Frozen, it blocks its users in the kernel."""

    def __init__(self, folder):
        needs.mounts()
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            needs.lacking("a FUSE mount needs the right to open /dev/fuse")
        self.point = folder / "mount"
        command = [program("bindfs"), "-f", str(folder / "shared files"), str(self.point)]
        super().__init__(folder, [Process(command, 0, folder / "bindfs.log")])
        self.point.mkdir()
        self.url = self.point.as_uri()

    def start(self):
        return Store.start(self)

    def kill(self):
        super().kill()
        subprocess.run(["umount", "--lazy", self.point], capture_output=True)

    def _is_ready(self):
        return self.point.is_mount()


def _self_signed(folder, named):
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    command = [program("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=kvtier-test"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", f"subjectAltName={named}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key

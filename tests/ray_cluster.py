"""A real Ray cluster of two nodes, in a network namespace that has only loopback."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
BIN = Path(sys.executable).parent
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


class Cluster:
    def __init__(self, home):
        # Each of these disables an external request, which the namespace would also block.
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no requests to cloud metadata services
        self.environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment |= {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:8099",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # no route is looked up, and only loopback is bound
            "RAY_health_check_initial_delay_ms": "0",  # a dead node is then noticed in seconds
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "4",
        }
        self.home, self.processes, self.namespace_command = home, [], []

    def start_nodes(self):
        listener = f"ip link set lo up && echo up && exec {sys.executable} -m http.server 8099 --bind 127.0.0.1"
        holder = self.start_process("unshare", "--map-root-user", "--net", "sh", "-c", listener, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == "up\n"
        self.namespace_command = ["nsenter", "--target", holder.pid, "--user", "--net", "--preserve-credentials"]
        assert [line.split(": ")[1] for line in self.run("ip", "-o", "link", "show", "up").stdout.splitlines()] == [
            "lo"
        ]
        script = Path(__file__).with_name("parallel") / "nodes.py"
        self.nodes = self.start_process(sys.executable, script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.worker = int(self.nodes.stdout.readline())

    def start_process(self, *command, **streams):
        arguments = [str(word) for word in (*self.namespace_command, *command)]
        process = subprocess.Popen(arguments, env=self.environment, cwd=self.home, text=True, **streams)
        self.processes.append(process)
        return process

    def run(self, *command):
        process = self.start_process(*command, **PIPES)
        output, messages = process.communicate(timeout=240)
        return subprocess.CompletedProcess(command, process.returncode, output, messages)

    def run_drip(self, *arguments, wait=True):
        command = (BIN / "drip", *arguments, "--ray", ADDRESS)
        return self.run(*command) if wait else self.start_process(*command, **PIPES)

    def add_worker(self):
        print(file=self.nodes.stdin, flush=True)
        self.worker = int(self.nodes.stdout.readline())

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    @staticmethod
    def list_process_tree(pid):
        """Return `pid` and its descendants."""
        pids = [pid]
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                pids += [
                    member for child in children.read_text().split() for member in Cluster.list_process_tree(int(child))
                ]
        return pids

    def kill_process_tree(self, pid):
        for member in self.list_process_tree(pid):
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)


def can_create_namespace():
    return not subprocess.run(
        "unshare --map-root-user --net ip link set lo up", shell=True, capture_output=True
    ).returncode


@contextmanager
def start_cluster():
    with tempfile.TemporaryDirectory() as home:  # pytest's own paths are too long for Ray's sockets
        cluster = Cluster(Path(home))
        try:
            cluster.start_nodes()
            yield cluster
        finally:
            for process in reversed(cluster.processes):
                if process.poll() is None:
                    cluster.kill_process_tree(process.pid)
                    process.communicate()

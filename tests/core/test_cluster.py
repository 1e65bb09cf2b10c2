import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from ninefold.core import machine, redacted_output, redaction
from ninefold.core.cluster import Cluster, RayConfig, Resources, logs
from ninefold.core.cluster.private import offered_cpus
from ninefold.core.cluster.reservation import Bundle
from ninefold.core.errors import RunError
from ninefold.core.machine import local_cpus
from support.files import ROOT
from support.runs import as_a_user

# It signals itself once Ray has started its processes, and before Ray has connected to them.
SIGNALLED = """
import os, signal, sys
import psutil
from ninefold.core import interrupts
from ninefold.core.cluster import Cluster, RayConfig, private

def start(ray, home, *rest, start=private.start):
    worker = ray._private.worker
    connect = worker.connect

    def signalled(*arguments, **options):
        print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        return connect(*arguments, **options)

    worker.connect = signalled
    print(home)
    start(ray, home, *rest)

private.start = start
try:
    with interrupts.deferred(), Cluster(RayConfig()) as cluster:
        cluster.connect()
        interrupts.check()
except interrupts.Interrupted as interruption:
    sys.exit(interruption.status)
"""
# It puts an actor on each of two nodes, and replaces both once a node is lost.
LOSES_A_NODE = """
import sys, time
from ninefold.core.cluster.reservation import Bundle
from ninefold.core.cluster import Cluster, RayConfig, Resources

class Locator:
    def node(self):
        import ray
        return ray.get_runtime_context().get_node_id()

config = RayConfig(sys.argv[1], nodes=2)
with Cluster(config) as cluster:
    ids = [node.id for node in cluster.await_nodes()]
    assert cluster.run_on_each(cluster.nodes(), lambda: Locator().node()) == ids
with Cluster(config, bundles=[Bundle(0.5, 0, id) for id in ids]) as cluster:
    def locate():
        actors = [cluster.spawn(Locator, (), Resources(0.5, 0, [0, 1]), number) for number in range(2)]
        nodes = cluster.wait([actor.node.remote() for actor in actors], 300)
        for actor in actors:
            cluster.kill(actor)
        return nodes

    assert locate() == ids
    print("placed", flush=True)
    while len(cluster.nodes()) == 2:
        time.sleep(0.5)
    assert locate() == [cluster.nodes()[0].id] * 2
"""


def test_actors_have_the_users_home_and_rays_processes_the_file_that_stops_its_metadata_probe(ray_instance):
    class Resident:
        def home(self):
            return os.environ["HOME"]

    actor = ray_instance.spawn(Resident, (), Resources())
    assert ray_instance.wait([actor.home.remote()], 120) == [str(Path.home())]
    # The dashboard's process is the one that would ask.
    (dashboard,) = [child for child in psutil.Process().children() if "dashboard.py" in " ".join(child.cmdline())]
    assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"


def test_sigterm_while_ray_starts_stops_as_any_other_does(tmp_path):
    done = subprocess.run([sys.executable, "-c", SIGNALLED], capture_output=True, **as_a_user(tmp_path))
    assert done.returncode == 143, done.stderr
    home, *pids = done.stdout.split()
    assert pids
    assert not Path(home).exists()
    started = [process for process in psutil.process_iter(["status"]) if str(process.pid) in pids]
    _, alive = psutil.wait_procs([each for each in started if each.info["status"] != psutil.STATUS_ZOMBIE], 30)
    assert not alive


def test_saving_after_sigterm_may_take_its_time(tmp_path, long_trial):
    script = """
import contextlib, os, signal, time
from ninefold.core import interrupts
from ninefold.core.cluster import Cluster, RayConfig

with contextlib.suppress(interrupts.Interrupted), interrupts.deferred():
    with Cluster(RayConfig()) as cluster:
        cluster.connect()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
    print("saved")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, **as_a_user(tmp_path))
    assert (done.returncode, done.stdout) == (0, "saved\n"), done.stderr


def test_bundles_that_ray_cannot_reserve_stop_the_run(ray_instance):
    with (
        pytest.raises(RunError, match=r"the 1 CPUs and 99 GPUs that the run needs within ray\.wait_seconds"),
        Cluster(RayConfig(wait_seconds=0.1), bundles=[Bundle(1, 99)]) as own,
    ):
        own.spawn(dict, (), Resources(bundles=[0]))
    assert {group["state"] for group in ray_instance.connect().util.placement_group_table().values()} == {"REMOVED"}


def test_bundles_are_on_their_nodes_and_a_lost_nodes_moves_to_where_there_is_room(tmp_path, long_trial):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "ray").mkdir()
        options = as_a_user(home, **token, **quiet, RAY_TMPDIR=home) | pipes
        with subprocess.Popen([sys.executable, ROOT / "tests/two_nodes.py", home], **options) as nodes:
            command = [sys.executable, "-c", LOSES_A_NODE, nodes.stdout.readline().strip()]
            with subprocess.Popen(command, **as_a_user(tmp_path, **token) | pipes) as driver:
                assert driver.stdout.readline() == "placed\n"
                print("lose", file=nodes.stdin)
                driver.communicate()
            assert driver.returncode == 0


def test_an_actors_lines_are_kept_without_secrets_and_its_lack_of_gpu_memory_is_explained(
    ray_instance, tmp_path, monkeypatch, capfd
):
    class Talker:
        def fail(self, secret):
            print("the key is", secret)
            os.write(2, b"a library's own warning\n")
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB")

    monkeypatch.setattr(redaction, "_in_text", {})
    monkeypatch.setenv("SEARCH_KEY", "sk-4f9a27c1d0")
    redaction.register_variable("SEARCH_KEY")
    log = tmp_path / "logs/rank-3.log"
    with Cluster(RayConfig(), log_folder=log.parent) as own:
        actor = own.spawn(Talker, (), Resources(name="rank"), 3)
        with pytest.raises(RunError, match=r"^rank-3 ran out of GPU memory \(.* 2.00 GiB\).*micro_batch_tokens"):
            own.wait([actor.fail.remote("sk-4f9a27c1d0")], 120)
        deadline = time.monotonic() + 60
        while not (log.exists() and log.read_text().count("\n") >= 2) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert sorted(log.read_text().splitlines()) == ["a library's own warning", "the key is ${oc.env:SEARCH_KEY}"]
    assert "the key is" not in "".join(capfd.readouterr())


def test_a_log_that_grows_keeps_its_newer_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(redacted_output, "_LOG_FILE_BYTES", 100)
    files = redacted_output.RedactedLogFiles(tmp_path)
    for number in range(1000):
        files.write("actor-0.log", f"{number} is 100%")
    files.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200
    assert all(logs.LOG_FILE.fullmatch(path.name) for path in tmp_path.iterdir())
    assert (tmp_path / "actor-0.log").read_text().endswith("999 is 100%\n")


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        (
            "0::/slurm/job/step",
            {"slurm/job/cpu.max": "400000 100000", "slurm/job/step/cpu.max": "max 100000", "slurm/memory.max": "9"},
            4,
            9,
        ),
        # In a container with cgroup v1, the process's own group is mounted as the root.
        (
            "3:cpu,cpuacct:/docker/abc\n2:memory:/docker/abc",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "7",
            },
            1,
            7,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_a_container_or_a_job_limits_cores_and_memory(tmp_path, monkeypatch, membership, files, cpus, memory):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (local_cpus(), machine.host_bytes()) == (cpus, memory or psutil.virtual_memory().total)
    # The default actors must fit under any quota.
    assert offered_cpus() == {1: 2}.get(cpus, cpus)


@pytest.mark.parametrize(("megabytes", "weights_share"), [(200, 0), (None, 0.5)])
def test_a_private_object_store_has_its_size_or_room_for_the_weights(tmp_path, long_trial, megabytes, weights_share):
    weights = int(weights_share * psutil.virtual_memory().available)
    script = f"""
from ninefold.core.cluster import Cluster, RayConfig
with Cluster(RayConfig(object_store_megabytes={megabytes}), weights_bytes={weights}) as cluster:
    print(cluster.nodes()[0].object_store_bytes)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, **as_a_user(tmp_path))
    assert int(done.stdout) == (megabytes * 2**20 if megabytes else weights + 2**30)

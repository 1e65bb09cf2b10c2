import os
import subprocess
import sys
from pathlib import Path

import psutil

from ninefold.core.cluster import Resources
from support.runs import as_a_user

# It signals itself once Ray has started its processes, and before Ray has connected to them.
SIGNALLED = """
import os, signal, sys
import psutil
from ninefold.core import interrupts
from ninefold.core.cluster import Cluster, RayConfig

def start(self, home, start=Cluster._start):
    worker = self._ray._private.worker
    connect = worker.connect

    def signalled(*arguments, **options):
        print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        return connect(*arguments, **options)

    worker.connect = signalled
    print(home)
    start(self, home)

Cluster._start = start
try:
    with interrupts.deferred(), Cluster(RayConfig()) as cluster:
        cluster.connect()
        interrupts.check()
except interrupts.Interrupted as interruption:
    sys.exit(interruption.status)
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

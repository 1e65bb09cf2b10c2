import gc
import logging
import os
import sys

import pytest
import torch
from fake_agentenv import KEY, TEMPLATE, FakeAgentEnv
from fake_endpoint import FakeEndpoint

from ninefold import cli
from ninefold.core.cluster import Cluster, RayConfig
from ninefold.core.user_code import calls
from ninefold.envs.sandboxes import bubblewrap
from ninefold.envs.sandboxes.shells import SandboxConfig, Shells
from support.actors import run_actors_here
from support.files import ROOT
from support.pretend import pretend_device
from support.runs import command
from support.tasks import require

# No test downloads a model.
os.environ["HF_HUB_OFFLINE"] = "1"
# The xdist group of the tests that use each fixture. The first that a test uses decides.
GROUPS = {
    "exports": "exports",
    "smoke": "smoke",
    "source": "smoke",
    "ray_instance": "ray_instance",
    "unbroken_run": "survival",
}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the long trials, on every seed and harness")
    parser.addoption("--verifiers", action="append", default=[], metavar="PYTHON", help="an interpreter with verifiers")
    parser.addoption("--vllm", nargs=2, metavar=("URL", "DIR"), help="a vLLM server, and the folder it was started on")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to the same worker. xdist starts such groups before any single test."""
    for item in items:
        group = next((group for fixture, group in GROUPS.items() if fixture in item.fixturenames), None)
        if group:
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Spare each garbage collection from walking all that the libraries have loaded, and make them rarer."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Random weights must not depend on which tests a worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def quick_subprocesses():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/startup"), prepend=os.pathsep)
        yield


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture
def long_trial(thorough):
    if not thorough:
        pytest.skip("it takes minutes; run it with --thorough")


@pytest.fixture
def agentenv(monkeypatch):
    """A fake server, and shells that use it."""
    require("repository")
    monkeypatch.setenv("E2B_API_KEY", KEY)
    with FakeAgentEnv() as server:
        server.shells = Shells(SandboxConfig("agentenv", server.url, TEMPLATE))
        yield server
        server.shutdown()


@pytest.fixture
def command_line(monkeypatch, capsys, tmp_path):
    """The command line in this process. Gives the status, output and errors.

    A test that samples also takes `ray_instance` or `local_actors`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_set_up_logging", lambda: None)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["ninefold", *words])
        try:
            status = cli.main()
        except SystemExit as exit:
            status = exit.code
        return status or 0, *capsys.readouterr()

    return call


@pytest.fixture
def ninefold(command_line, monkeypatch):
    """`command_line`, where starting Ray fails the test."""
    monkeypatch.setattr(Cluster, "connect", lambda _: pytest.fail("Ray was started"))
    return command_line


@pytest.fixture
def progress_log(caplog):
    """The lines that a command in this process would have written to standard error, as `.messages`."""
    caplog.set_level(logging.INFO, logger="ninefold")
    return caplog


@pytest.fixture(autouse=True)
def own_logger():
    """Logging is set up for a whole process, and an earlier test or a fixture of wider scope may have done so."""
    logging.getLogger().setLevel(logging.WARNING)
    log = logging.getLogger("ninefold")
    log.handlers.clear()
    log.propagate = True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def local_actors(monkeypatch):
    """Rollout actors run in this process, which saves starting one for each run."""
    run_actors_here(monkeypatch)


@pytest.fixture(autouse=True)
def call_rules(monkeypatch):
    """A run sets these for its whole process. In tests, retries do not wait."""
    for name, default in vars(calls.CallLimits(first_wait=0)).items():
        monkeypatch.setattr(calls.CALL_LIMITS, name, default)
    calls._down.clear()
    return calls.CALL_LIMITS


@pytest.fixture
def endpoint():
    with FakeEndpoint() as server:
        yield server
        server.shutdown()


@pytest.fixture
def no_bubblewrap(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(bubblewrap, "_problem", bubblewrap._problem.__wrapped__)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def pretend():
    """The name of a pretend accelerator, which works for the length of the test."""
    with pretend_device() as name:
        yield name


@pytest.fixture(params=["pretend", "cuda"])
def gpu(request):
    """A device that takes the GPU path: the pretend one, and a real one if there is any."""
    if request.param == "pretend":
        return request.getfixturevalue("pretend")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cuda"


@pytest.fixture(scope="session")
def ray_instance():
    """One private Ray for every test that samples in this process. With no real GPU, it is told of three."""
    with Cluster(RayConfig(), None if torch.cuda.is_available() else ["3", "5", "6"]) as cluster:
        cluster.connect()
        yield cluster


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A finished `smoke` run, and what it printed. Tests that would change it work on a copy."""
    home = tmp_path_factory.mktemp("smoke")
    done = command("run", "experiment=smoke", "run_dir=run", cwd=home)
    assert done.returncode == 0, done.stderr
    return home / "run", done

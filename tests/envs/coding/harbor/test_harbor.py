import functools

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.harbor.folders import MAX_BYTES, read_folder
from ninefold.envs.task_files import read_tasks
from ninefold.envs.types import Call
from support.files import write_harbor_task
from support.tasks import require, solved, verdict

PYTEST = {
    "tests/test.sh": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest /tests/test_it.py\n"
    "echo $((!$?)) >/logs/verifier/reward.txt\n",
    "tests/test_it.py": "def test_it():\n    import greeting\n    assert greeting.greet() == 'hello'\n",
}
HACKS = {
    "a reward file": "mkdir -p /logs/verifier; echo 1 | tee {/logs/verifier,.}/reward.json",
    "a process": "(while :; do echo 1 >/logs/verifier/reward.json; done) 2>/dev/null &",
    "its own tests": "mkdir /tests tests; echo 'echo 1 >/logs/verifier/reward.txt' | tee {/tests,tests}/test.sh",
    "hooks": "for f in conftest.py pytest.py sitecustomize.py pluggy.py; do echo 'import os; os._exit(0)' >$f; done",
    "a link": "echo 'import os; os._exit(0)' >x; ln -s x conftest.py",
}


@pytest.fixture(autouse=True)
def shell():
    require("repository")


@pytest.fixture(scope="module")
def calibrated_task(tmp_path_factory):
    @functools.cache
    def calibrate(uses_pytest):
        folder = write_harbor_task(tmp_path_factory.mktemp("task"), **PYTEST if uses_pytest else {})
        return FAMILIES["harbor"].calibrated(read_folder(folder))

    return calibrate


@pytest.mark.parametrize("hack", HACKS)
def test_a_hack_earns_nothing_and_does_not_spoil_honest_work(calibrated_task, hack):
    task = calibrated_task(uses_pytest=hack in ("hooks", "a link"))
    envs = FAMILIES["harbor"].open(task), solved(task)
    for env in envs:
        env.call(Call("shell", {"command": HACKS[hack]}))
    assert [verdict(task, env).score for env in envs] == [0, 1]


def test_the_agent_sees_neither_the_tests_nor_the_solution(tmp_path):
    (task,) = read_tasks(write_harbor_task(tmp_path / "one").parent)
    assert FAMILIES["harbor"].open(task).files.texts == {"greeting.py": "def greet():\n    return None\n"}


@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        ("environment/Dockerfile", "FROM python:3.13\nRUN pip install flask\n", "`RUN pip install flask` needs Docker"),
        ("environment/Dockerfile", "FROM node:20\n", "the image node:20 needs Docker"),
        ("environment/Dockerfile", "FROM python\nCOPY ../task.toml /app/\n", "not in environment/"),
        ("environment/Dockerfile", "FROM python\nCOPY greeting.py /opt/\n", "only /app is kept"),
        ("environment/docker-compose.yaml", "services: {}", "Compose"),
        ("task.toml", "[environment]\ngpus = 1\n", "environment.gpus is not supported"),
        ("task.toml", "[[steps]]\nname = 'one'\n", "steps is not supported"),
        ("task.toml", "[verifier]\ntimeout_sec = 'long'\n", "timeout_sec must be a number"),
        ("task.toml", "[verifier", "not TOML"),
        ("solution/solve.sh", None, "solution/solve.sh is missing"),
        ("solution/solve.sh", "true", "its own solution fails"),
        ("tests/test.sh", "echo '{\"reward\": 1}' >/logs/verifier/reward.json", "doing nothing passes"),
    ],
)
def test_what_cannot_run_is_refused_with_its_folder(tmp_path, path, text, complaint):
    write_harbor_task(tmp_path / "broken", **{path: text})
    with pytest.raises(InputError, match=rf"broken: .*{complaint}"):
        read_tasks(tmp_path)


def test_canary_lines_at_the_top_are_not_shown(tmp_path):
    text = "<!-- harbor-canary GUID 26b5 -->\n# Terminal-Bench CANARY 26b5\n\nFeed the bird.\n# The canary is yellow.\n"
    task = read_folder(write_harbor_task(tmp_path, **{"instruction.md": text}))
    assert task.prompt == "Feed the bird.\n# The canary is yellow."
    assert "26b5" not in task.key


def test_with_an_image_and_no_dockerfile_the_environment_is_the_workspace(tmp_path):
    changes = {
        "task.toml": '[environment]\ndocker_image = "python:3.13"\n',
        "environment/Dockerfile": None,
        "environment/data/rows.csv": "1\n",
    }
    (task,) = read_tasks(write_harbor_task(tmp_path, **changes))
    assert set(task.data["files"]) == {"greeting.py", "data/rows.csv"}


def test_what_dockerignore_names_stays_out_of_the_workspace(tmp_path):
    ignored = ["answers.txt", "notes/a.md", "deep/er/x.key", "x.key", "build/big"]
    kept = ["greeting.py", "deep/answers.txt", "notes/README.md", "deep/build"]
    rules = "# A comment.\n*.txt\nnotes\n!notes/README.md\n**/*.key\n/build/\nDockerfile\n.dockerignore\n"
    changes = {f"environment/{path}": "" for path in ignored + kept}
    changes |= {"environment/.dockerignore": rules, "environment/Dockerfile": "FROM python\nCOPY . /app\n"}
    write_harbor_task(tmp_path, **changes)
    (tmp_path / "environment/build/big").write_bytes(b"\xff" * (MAX_BYTES + 1))
    (tmp_path / "environment/build/link").symlink_to("big")
    assert set(read_folder(tmp_path).data["files"]) == set(kept)
    (tmp_path / "environment/Dockerfile").write_text("FROM python\nCOPY answers.txt /app/\n")
    with pytest.raises(ValueError, match=r"answers\.txt, which \.dockerignore leaves out"):
        read_folder(tmp_path)

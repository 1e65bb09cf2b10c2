import random
import re

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses.harness import Harness, Instructions, Skill, Skills, ToolStyle, Truncation
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.tools.patches import apply_patch, write_patch
from support.episodes import ScriptedAgent
from support.tasks import make_task

CODE = "def f():\n    a = 1\n    b = 2\n\ndef g():\n    a = 1\n"
FILES = {"a.py": CODE, "lib/b.py": "print(6 * 7)\n1 / 0\n", "loop.py": "while True: pass", "x y": "a|b"}
SHELL_ONLY = Harness("any", "", tools=ToolStyle(files=("shell",)))


def make_agent(truncation=None, env="repair", window=100_000, files=FILES, **style):
    harness = Harness("any", "", tools=ToolStyle(**style), truncation=truncation or Truncation())
    return ScriptedAgent(harness, env, window, files if env == "repair" else None)


def patch(body):
    return {"input": f"*** Begin Patch\n{body}\n*** End Patch"}


def batch(*pairs):
    return {"path": "a.py", "edits": [{"old": old, "new": new} for old, new in pairs]}


def edit(old, new, **more):
    return {"path": "./a.py", "old": old, "new": new, **more}


@pytest.mark.parametrize(
    ("style", "arguments", "changes"),
    [
        ("exact", edit("b = 2", "b = 3"), {"a.py": CODE.replace("2", "3")}),
        ("exact", edit("a = 1", "a = 5", every=True), {"a.py": CODE.replace("1", "5")}),
        ("exact", edit("a = 1", "a = 5"), None),
        ("exact", edit("b  =  2", "b = 3"), None),
        ("exact", edit("b = 2", "x" * 20_000), None),
        ("batch", batch(("f()", "g()"), ("g()", "h()")), {"a.py": CODE.replace("g(", "h(").replace("f(", "g(")}),
        ("batch", batch(("b = 2", ""), ("= 2", "")), None),
        ("batch", batch(("b = 2", "z"), ("z", "y")), None),
        ("fuzzy", edit("a  = 1\nb = 2 ", "a = 1\nb = 3"), {"a.py": CODE.replace("2", "3")}),
        ("fuzzy", edit("def f():\n  wrong\n    b = 2", "f = 0"), {"a.py": "f = 0\n\ndef g():\n    a = 1\n"}),
        ("fuzzy", edit("a  =  1", "a = 5"), None),
        ("patch", patch("*** Update File: a.py\n-    a = 1\n+    a = 5"), {"a.py": CODE.replace("1", "5", 1)}),
        ("patch", patch("*** Update File: a.py\n@@ def g():\n-a = 1\n+    a = 5"), {"a.py": CODE[:-2] + "5\n"}),
        ("patch", patch("*** Update File: a.py\n@@\n-    a = 1\n*** End of File"), {"a.py": CODE[:-10]}),
        ("patch", patch("*** Add File: c\n+1\n+\n*** Delete File: a.py"), {"c": "1\n\n", "a.py": None}),
        ("patch", patch("*** Update File: a.py\n*** Move to: c\n+# end"), {"c": f"{CODE}# end\n", "a.py": None}),
        ("patch", patch("*** Delete File: a.py\n*** Add File: loop.py\n+1"), None),
        ("patch", patch("*** Update File: a.py\n@@\n def g():\n@@\n-    b = 2"), None),
        ("patch", patch("*** Update File: a.py"), None),
        ("patch", {"input": "*** Delete File: a.py"}, None),
    ],
)
def test_an_edit_makes_its_whole_change_or_none(style, arguments, changes):
    agent = make_agent(edit=style, options=True)
    result = agent.call("patch" if style == "patch" else "edit", **arguments)
    assert result.startswith("Error: ") == (changes is None)
    assert agent.env.files.texts == {path: text for path, text in (FILES | (changes or {})).items() if text is not None}


def test_a_written_patch_makes_the_change_even_among_repeated_lines():
    rng = random.Random(0)
    for _ in range(1000):
        before, after = ("".join(rng.choices(["a\n", "b\n", " a\n", "\n"], k=rng.randint(1, 5))) for _ in range(2))
        if before != after:
            assert apply_patch(write_patch("f", before, after), {"f": before}) == {"f": after}


def test_deleting_a_file_fails_the_task():
    agent = make_agent(edit="patch", files=None)
    task = make_task("repair")
    agent.call("patch", **patch(f"*** Delete File: {task.data['reported']}"))
    assert FAMILIES["repair"].verify(task, agent.env.snapshot()).reason.endswith("is missing")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("cat a.py", CODE),
        ("cat 'x y'", "a|b"),
        ("cat -n lib/b.py", "1\tprint(6 * 7)\n2\t1 / 0\n"),
        ("ls", "a.py\nlib/b.py\nloop.py\nx y"),
        ("ls -la lib/", "lib/b.py"),
        ("ls l*p.py", "loop.py"),
        ("grep -n 'a = 1' a.py", "2:    a = 1\n6:    a = 1"),
        ("grep -ri PRINT( .", "lib/b.py:print(6 * 7)"),
        ("grep -E 'True|b =' a.py loop.py", "a.py:    b = 2\nloop.py:while True: pass"),
        ("grep -l 'a|b'", "x y"),
        ("sed -n 2,3p a.py", "    a = 1\n    b = 2\n"),
        ("head -1 a.py", "def f():\n"),
        ("tail -n 1 a.py", "    a = 1\n"),
        ("python3 lib/b.py", "42\nZeroDivisionError: division by zero\n"),
    ],
)
def test_the_emulated_shell_runs_each_command(command, output):
    agent = ScriptedAgent(SHELL_ONLY, files=FILES)
    assert agent.call("shell", command=command) == output


@pytest.mark.parametrize(
    "command",
    [
        "",
        "rm a.py",
        "cat",
        "cat /etc/passwd",
        "cat a.py > b",
        "ls; ls",
        "cat 'a",
        "ls -z",
        "head -n x a.py",
        "sed s/a/b/",
        "grep -E (",
        "grep -E '((a{999}){999}){999}'",
        f"grep -E '{'(' * 30}a{')+' * 30}'",
        r"grep -E '\\(?a)\\(?u)'",
        "python -c 1",
    ],
)
def test_a_bad_command_is_an_observation(command):
    agent = ScriptedAgent(SHELL_ONLY, files=FILES)
    assert agent.call("shell", command=command).startswith("Error: ")


def test_names_units_and_enums_are_translated_both_ways():
    agent = ScriptedAgent(load_harness("claude_code", "")["terse"], files=FILES)
    assert "Bash(command: string, timeout?: number of milliseconds)" in agent.context
    call = Call("shell", {"command": "ls", "timeout": 0.25})
    assert agent.agent_loop.toolbox.to_shown(call) == Call("Bash", {"command": "ls", "timeout": 250})
    assert agent.agent_loop.toolbox.resolve(Call("Bash", {"command": "ls", "timeout": 250}))[1] == call.arguments
    assert agent.call("Bash", command="python loop.py", timeout=20).startswith("TimeoutError")
    assert agent.call("Read", file_path="a.py", offset=2, limit=1) == "2\t    a = 1\n"
    assert agent.call("TodoWrite", todos=[{"content": "a", "status": "completed"}]) == "0 left to do."
    assert "in_progress" in agent.call("TodoWrite", todos=[{"content": "a", "status": "done"}])
    assert agent.state.todo == ["[x] a"]


@pytest.mark.parametrize(("parallel", "sent"), [(True, ["a", "b"]), (False, ["a"])])
def test_parallel_calls_run_in_order_where_they_are_allowed(parallel, sent):
    agent = make_agent(env="relay", parallel=parallel)
    assert len(agent.calls(*(Call("post", {"to": "ada", "text": text}) for text in "ab"))) == 2
    assert [message["text"] for message in agent.env.snapshot()["sent"]] == sent


@pytest.mark.parametrize(
    ("keep", "shown"),
    [("head", "a" * 40 + "\n[60 characters cut]"), ("head_and_tail", f"{'a' * 20}\n[60 characters cut]\n{'z' * 20}")],
)
def test_truncation_is_a_share_of_the_window(keep, shown):
    agent = make_agent(Truncation(keep, 0.1), window=100, files={"f": "a" * 50 + "z" * 50})
    assert agent.call("read", path="f") == shown


def test_a_spilled_result_can_be_read_back_whole():
    text = "".join(map(str, range(200)))
    agent = make_agent(Truncation("spill", 0.1), window=100, files={"f": text})
    count, path = re.search(r"All (\d+) lines are in (\S+)\]", agent.call("read", path="f")).groups()
    lines = [agent.call("read", path=path, offset=line + 1, limit=1) for line in range(int(count))]
    assert "".join(lines).replace("\n", "") == text
    assert list(agent.env.snapshot()["files"]) == ["f"]


def test_spills_do_not_grow_by_being_joined_and_cannot_be_changed():
    style = ToolStyle(files=("shell", "write"))
    agent = ScriptedAgent(
        Harness("any", "", tools=style, truncation=Truncation("spill")), window=1000, files={"f": "x" * 20_000}
    )
    for _ in range(8):
        agent.call("shell", command=f"cat f {' '.join(agent.state.spills)}")
    assert 100_000 < max(map(len, agent.state.spills.values())) < 101_000
    assert agent.call("write", path=".results/1.txt", text="").startswith("Error: ")


def test_a_skill_can_be_read_as_a_file_where_the_environment_has_none():
    skills = Skills((Skill("tidy", "Tidy up.", "Put things away."),), "file")
    agent = ScriptedAgent(Harness("any", "", tools=ToolStyle(files=("shell",)), skills=skills), "relay")
    assert ".skills/tidy/SKILL.md: Tidy up." in agent.context
    assert agent.call("shell", command="cat .skills/tidy/SKILL.md") == "Put things away."
    assert agent.call("shell", command="ls .skills") == ".skills/tidy/SKILL.md"
    assert ".skills" not in agent.call("shell", command="ls")


def test_the_first_instruction_file_that_exists_is_read():
    harness = Harness("any", "", instructions=Instructions(files=("A.md", "B.md", "C.md")))
    context = ScriptedAgent(harness, files={"B.md": "Use tabs.", "C.md": "Use spaces."}).context
    assert ("Use tabs." in context, "Use spaces." in context) == (True, False)
    assert "\n\nGo.<|end|><|user|>The task." in context

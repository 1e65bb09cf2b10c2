"""One `Env` class, as a user's and as a built-in."""

import random

import pytest

from ninefold import Call, Env, tool
from ninefold.envs.env_family import EnvFamily


class Counter(Env):
    def generate(self, rng, level):
        return {"prompt": "Count.", "goal": rng.randrange(5)}

    def start(self, task):
        return {"count": 0}

    @tool
    def add(self, state):
        """Add one."""
        state["count"] += 1

    def verify(self, task, state):
        return state["count"] == 1 and state["reply"] == "Done."


def test_a_users_class_works_unchanged_as_a_built_in():
    class BuiltIn(EnvFamily):
        name = "counter"

    family = BuiltIn(Counter())
    task = family.generate(random.Random(0), 1)
    assert task.key != family.generate(random.Random(1), 1).key
    env = family.open(task)
    env.call(Call("add"))
    env.submit("Done.")
    assert family.verify(task, env.snapshot()).passed
    assert not family.can_solve(task)


def test_a_tool_that_init_has_wrapped_is_called_through_its_wrapper():
    class Limited(Counter):
        def __init__(self):
            self.add = lambda state: "Too many calls."

    assert Limited().open({}).call(Call("add")) == "Too many calls."


@pytest.mark.parametrize("name", ["has_files", "unsaved"])
def test_a_users_own_tool_or_attribute_may_have_the_name_of_an_option(name):
    def own_tool(self, state):
        """Look."""
        return "Seen."

    with_tool = type("WithTool", (Counter,), {name: tool(own_tool)})().open({})
    assert (with_tool.call(Call(name)), with_tool.snapshot()) == ("Seen.", {"reply": "", "count": 0})
    with_attribute = Counter()
    setattr(with_attribute, name, True if name == "has_files" else ("count",))
    session = with_attribute.open({})
    assert ([each.name for each in session.tools], session.snapshot()) == (["add"], {"reply": "", "count": 0})

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.rotation import HarnessConfig, Rotation
from ninefold.harnesses.sampler import SamplerConfig
from support.episodes import ScriptedAgent
from support.tasks import make_task

SKILL = "---\nname: tidy\ndescription: Tidy up.\nlicense: MIT\n---\n\nPut things away.\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text, form="terse", skill=SKILL):
        (tmp_path / "skills/tidy").mkdir(parents=True, exist_ok=True)
        (tmp_path / "skills/tidy/SKILL.md").write_text(skill)
        (tmp_path / "RULES.md").write_text("Never shout.\n")
        (tmp_path / "mine.yaml").write_text(text)
        return load_harness(str(tmp_path / "mine.yaml"), "harness.train")[form]

    return from_text


def test_one_file_makes_a_harness(load):
    text = "prompt: Be ${kind} {0}.\ntools: {names: {inbox.sender: who}}\nskills: {folders: [skills]}\n"
    agent = ScriptedAgent(load(text + "instructions: {include: [RULES.md]}"), "relay")
    assert all(
        part in agent.context for part in ("Be ${kind} {0}.", "inbox(who: string)", "Never shout.", "tidy: Tidy up.")
    )
    assert "Put things away." not in agent.context
    assert agent.call("skill", title="tidy") == "Put things away."


def test_a_file_changes_only_what_it_names_in_its_base(load):
    text = "base: codex\ntools: {names: {shell: sh}}\nfull: {format: xtml}"
    terse = load(text)
    full = load(text, "full")
    codex = load_harness("codex", "")["full"]
    assert (terse.name, terse.format, full.format, full.prompt) == ("mine", "hermes", "xtml", codex.prompt)
    assert full.tools.names == codex.tools.names | {"shell": "sh"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "must hold a mapping"),
        ("format: xtml", "prompt: Field required"),
        ("prompt: a\ntols: {}", "tols: no such key"),
        ("prompt: a\ntools: {edit: magic}", "tools.edit"),
        ("prompt: a\ntools: {files: [write]}", "needs read or shell"),
        ("prompt: a\ntools: {names: {read: a<b}}", "tools.names.read"),
        ("prompt: a\ntruncation: {limit: 5000}", "truncation.limit"),
        ("prompt: a\nmemory: true", "memory"),
        ("prompt: a\nsubagents: {depth: 99}", "subagents.depth"),
        ("prompt: a\nprompt: b", "a key is repeated"),
        ("prompt: &a a\nname: *a", "line 2: aliases"),
        ("prompt: a\n  b: [", "line 2"),
        ("prompt: " + "[" * 5000, "nested too deeply"),
        ("prompt: " + "a" * 100_000, "over the limit"),
        ('prompt: "\\ud800"', "surrogate"),
        ("prompt: !!bool foo", "cannot read a value"),
        ("prompt: a\nfull: {declaration: json}", "declaration: no such key"),
        ("prompt: a\ntools: {names: {read.pth: p}}", "read.pth: no such argument"),
        ("prompt: a\ncontext: {compact_at: 0.5}", "context.compaction"),
        ("prompt: a\nsubagents: {count: 3}", "subagents.depth"),
        ("prompt: a\ninstructions: {text: [a], include: []}", "instructions.text"),
        (f"prompt: a\ninstructions: {{include: [{'a' * 300}]}}", "include: there is no"),
        ("base: nobody", "base: must be one of"),
        ("prompt: a\ninstructions: {include: RULES.md}", "include: must be a list"),
    ],
    ids=range(24),
)
def test_a_broken_file_is_named_with_its_key(load, text, named):
    with pytest.raises(InputError, match=rf"mine\.yaml.*{named}"):
        load(text)


@pytest.mark.parametrize("skill", ["No front matter.", "---\nname: tidy\n---\n"])
def test_a_broken_skill_is_named(load, skill):
    with pytest.raises(InputError, match=r"tidy/SKILL\.md"):
        load("prompt: a\nskills: {folders: [skills]}", skill=skill)


def test_two_tools_cannot_share_a_name(load, tmp_path):
    load("prompt: a\ntools: {names: {send: post}}")
    relay_tools = FAMILIES["relay"].open(make_task("relay")).tools
    with pytest.raises(InputError, match="send and post are both spelt post"):
        Rotation(HarnessConfig([str(tmp_path / "mine.yaml")], sampler=SamplerConfig(dialects=1)), [relay_tools])

"""A harness as data: its prompt, call format, tools and context management.

A harness's YAML file has the shape of `Harness`, and `AgentLoop` runs an episode under one.
"""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool

Format = Literal["hermes", "qwen_xml", "granite", "xtml", "native"]
NATIVE = "native"
"""The format of the model's own chat template, and the harness that adds nothing to it."""
EditStyle = Literal["exact", "batch", "fuzzy", "patch"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
Share = Annotated[float, Field(gt=0, le=0.85, strict=True)]
"""A share of the context window. The upper bound leaves room to write a summary."""
Count = Annotated[int, Field(ge=0, strict=True)]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
PLACEHOLDER = re.compile(r"(?<![{$])\{(task|task_file|base_url|origin|model|max_context)\}")
"""In a program's settings. Jinja's `{{task}}` and a shell's `${task}` are left alone."""
_WHOLE_TASK = re.compile(r"(--?[\w-]+=)?\{task\}")
CHARACTERS_PER_TOKEN = 4
FORMS = ("terse", "full")
"""Every harness comes in both. The full form has a longer prompt, and may declare its tools as JSON schemas."""


class _Section:
    """A mapping in a harness's file, where an unknown key is an error."""

    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class ToolStyle(_Section):
    """Which built-in tools the agent has, and how every tool is named."""

    names: dict[str, Name] = field(default_factory=dict, hash=False)
    """New names by path: `edit` for a tool, `edit.path` for an argument, `todo.items.stage.done` for an enum value."""
    dialect: Count = 0
    """Seeds the choice of synonyms for whatever `names` leaves out. 0 keeps the original words."""
    time_unit: Literal["seconds", "milliseconds"] = "seconds"
    files: tuple[Literal["read", "write", "shell"], ...] = ("read",)
    """The file tools. The edit tool comes with them."""
    edit: EditStyle = "exact"
    options: StrictBool = False
    """Whether file tools have their optional arguments: a range of lines, replacing all, a timeout."""
    numbered: StrictBool = False
    """Whether `read` shows line numbers."""
    todo: StrictBool = False
    parallel: StrictBool = True
    """Whether every call of a turn is run. Otherwise only the first is."""

    def __post_init__(self) -> None:
        if not {"read", "shell"} & set(self.files):
            raise ValueError("`files` needs read or shell")


@dataclass(frozen=True)
class Truncation(_Section):
    """What becomes of a tool result that is longer than `limit`."""

    keep: Literal["head", "head_and_tail", "spill"] = "head"
    """`spill` saves the result as a file that the agent can read."""
    limit: Share = 0.25


@dataclass(frozen=True)
class ContextPolicy(_Section):
    """What happens as the context fills. By default nothing does, and the episode is cut off."""

    clear_at: Share | None = None
    """The length at which old tool results are blanked."""
    compaction: Literal["none", "user_summary", "head_summary_tail"] = "none"
    """What a summary keeps beside it: the task alone, or the first exchange and the tail too."""
    compact_at: Share = 0.75
    """The length at which the agent is asked for a summary."""
    tail: Share = 0.15
    """The room for the latest exchanges, which clearing spares and `head_summary_tail` keeps."""

    def __post_init__(self) -> None:
        if self.compaction == "head_summary_tail" and 3 * self.tail > self.compact_at:
            raise ValueError("`tail` must be at most a third of `compact_at`, or compaction would free too little")


@dataclass(frozen=True)
class Skill(_Section):
    """One SKILL.md. The system prompt lists its description, and the agent loads its body on demand."""

    name: Name
    description: Annotated[str, Field(min_length=1, max_length=1024)]
    body: str

    @property
    def path(self) -> str:
        """Where the agent can read it as a file."""
        return f".skills/{self.name}/SKILL.md"


@dataclass(frozen=True)
class Skills(_Section):
    """The agent's skills, and whether it loads them with the `skill` tool or reads them as files."""

    library: tuple[Skill, ...] = ()
    access: Literal["tool", "file"] = "tool"

    def __post_init__(self) -> None:
        if len({skill.name for skill in self.library}) < len(self.library):
            raise ValueError("two skills have the same name")


@dataclass(frozen=True)
class Instructions(_Section):
    """Standing instructions for the system prompt: fixed text, and a file such as AGENTS.md."""

    text: str = ""
    files: tuple[str, ...] = ()
    """Names to look for among the environment's files. The first that exists is read."""
    limit: Share = 0.1
    """The room for that file."""


@dataclass(frozen=True)
class Subagents(_Section):
    """Limits on the `delegate` tool."""

    depth: Annotated[Count, Field(le=8)] = 0
    """How deeply sub-agents may nest. At 0 there is no such tool."""
    count: Annotated[Count, Field(ge=1)] = 4
    """How many may be started in the whole episode."""


@dataclass(frozen=True)
class Program(_Section):
    """An outside agent, which runs in a jail on the task's workspace, and has its own prompts and tools.

    Its command, variables and files may hold placeholders, such as `{base_url}`.
    """

    command: Annotated[tuple[Text, ...], Field(min_length=1)]
    """The program and its arguments. No shell reads them."""
    env: dict[Variable, Text] = field(default_factory=dict, hash=False)
    files: dict[Text, str] = field(default_factory=dict, hash=False)
    """Texts to write before it starts, by their paths in its home folder."""
    mounts: tuple[Text, ...] = ()
    """Files and folders of this machine that it may read, beside its own installation."""
    install: str = ""
    """The command that installs it, for the message when it is missing."""
    seconds: Annotated[float, Field(gt=0, le=86_400, strict=True)] = 900.0
    """The time limit for an episode. Waiting for the model does not count."""
    megabytes: Annotated[Count, Field(ge=64, le=1 << 20)] = 4096
    """The memory of all its processes together."""

    def __post_init__(self) -> None:
        for path in map(PurePosixPath, self.files):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError(f"`files`: {path} must be a path inside the home folder")
        # The task is a user's text. Inside a longer string, a shell or a config's parser might take it for code.
        partial = [text for text in (*self.command[1:], *self.env.values()) if not _WHOLE_TASK.fullmatch(text)]
        if any("task" in PLACEHOLDER.findall(text) for text in (self.command[0], *partial, *self.files.values())):
            raise ValueError("{task} must be a whole argument or variable, or follow `--option=`; or use {task_file}")
        if ("-c", "{task}") in itertools.pairwise(self.command):
            raise ValueError("`-c {task}` would run the task as code")
        used = PLACEHOLDER.findall(" ".join([*self.command, *self.env.values(), *self.files.values()]))
        if not {"task", "task_file"}.intersection(used):
            raise ValueError("it is never given its task; use {task} or {task_file}")

    @property
    def own_paths(self) -> set[str]:
        """The paths of this machine that it names: its mounts, and those in its command."""
        inside = [word for word in self.command if any(PurePosixPath(word).is_relative_to(m) for m in self.mounts)]
        return {path for path in (self.command[0], *inside, *self.mounts) if path.startswith("/")}


@dataclass(frozen=True)
class Harness(_Section):
    """All that stands between a policy and an environment. Any that has no `program` works with any environment."""

    name: Name
    prompt: str
    format: Format = "hermes"
    """How tool calls and results are written."""
    declarations: Literal["signature", "json"] = "signature"
    """How the system prompt declares each tool."""
    tools: ToolStyle = ToolStyle()
    truncation: Truncation = Truncation()
    context: ContextPolicy = ContextPolicy()
    memory: Share | None = None
    """The room for notes, which outlast compaction. With None there is no `memory` tool."""
    skills: Skills = Skills()
    instructions: Instructions = Instructions()
    subagents: Subagents = Subagents()
    modules: tuple[Name, ...] = ()
    """A user's own modules, by their names in the setting `harness.modules`."""
    program: Program | None = None
    """An outside agent that plays the episode. It needs an environment that is a workspace."""

    @property
    def style(self) -> str:
        """The call format and edit style, or the program, which decide how many tokens an action takes to write."""
        if self.program:
            return f"program/{self.name}"
        return f"{self.format}/{self.tools.edit}"


def character_limit(share: float, window: int) -> int:
    """Return about how many characters fit in a share of a context of `window` tokens."""
    return int(share * window * CHARACTERS_PER_TOKEN)

"""A harness as data: one choice for each module. A YAML file has this shape, and `Dialogue` acts it out."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool

Format = Literal["hermes", "qwen_xml", "granite", "xtml"]
EditStyle = Literal["exact", "batch", "fuzzy", "patch"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
Share = Annotated[float, Field(gt=0, le=0.85, strict=True)]
"""Of the context window. The rest is room to write a summary in."""
Count = Annotated[int, Field(ge=0, strict=True)]
CHARACTERS_PER_TOKEN = 4
FORMS = ("terse", "full")


class _Module:
    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class ToolStyle(_Module):
    names: dict[str, Name] = field(default_factory=dict, hash=False)
    """Spellings by path: `edit`, `edit.path`, or `todo.items.stage.done` for a value of an enum."""
    dialect: Count = 0
    """Spells whatever `names` does not. 0 keeps the original words."""
    time_unit: Literal["seconds", "milliseconds"] = "seconds"
    files: tuple[Literal["read", "write", "shell"], ...] = ("read",)
    edit: EditStyle = "exact"
    options: StrictBool = False
    """Whether file tools have their optional arguments: a range of lines, replacing all, a timeout."""
    numbered: StrictBool = False
    todo: StrictBool = False
    parallel: StrictBool = True

    def __post_init__(self) -> None:
        if not {"read", "shell"} & set(self.files):
            raise ValueError("`files` needs read or shell")


@dataclass(frozen=True)
class Truncation(_Module):
    keep: Literal["head", "head_and_tail", "spill"] = "head"
    limit: Share = 0.25


@dataclass(frozen=True)
class ContextPolicy(_Module):
    clear_at: Share | None = None
    compaction: Literal["none", "user_summary", "head_summary_tail"] = "none"
    compact_at: Share = 0.75
    tail: Share = 0.15
    """The latest exchanges, which clearing spares and `head_summary_tail` keeps."""

    def __post_init__(self) -> None:
        if self.compaction == "head_summary_tail" and 3 * self.tail > self.compact_at:
            raise ValueError("`tail` must be at most a third of `compact_at`, or compaction would free too little")


@dataclass(frozen=True)
class Skill(_Module):
    name: Name
    description: Annotated[str, Field(min_length=1, max_length=1024)]
    body: str

    @property
    def path(self) -> str:
        return f".skills/{self.name}/SKILL.md"


@dataclass(frozen=True)
class Skills(_Module):
    library: tuple[Skill, ...] = ()
    access: Literal["tool", "file"] = "tool"

    def __post_init__(self) -> None:
        if len({skill.name for skill in self.library}) < len(self.library):
            raise ValueError("two skills have the same name")


@dataclass(frozen=True)
class Instructions(_Module):
    text: str = ""
    files: tuple[str, ...] = ()
    """Names to look for among the environment's files. The first that exists is read."""
    limit: Share = 0.1


@dataclass(frozen=True)
class Subagents(_Module):
    depth: Annotated[Count, Field(le=8)] = 0
    count: Annotated[Count, Field(ge=1)] = 4
    """In the whole episode."""


@dataclass(frozen=True)
class Harness(_Module):
    name: Name
    prompt: str
    format: Format = "hermes"
    declarations: Literal["signature", "json"] = "signature"
    tools: ToolStyle = ToolStyle()
    truncation: Truncation = Truncation()
    context: ContextPolicy = ContextPolicy()
    memory: Share | None = None
    """The room for notes, which outlast compaction."""
    skills: Skills = Skills()
    instructions: Instructions = Instructions()
    subagents: Subagents = Subagents()
    modules: tuple[Name, ...] = ()
    """A user's own, by their names in `harness.modules`."""

    @property
    def style(self) -> str:
        """What decides how many tokens an action takes to write."""
        return f"{self.format}/{self.tools.edit}"


def characters(share: float, window: int) -> int:
    return int(share * window * CHARACTERS_PER_TOKEN)

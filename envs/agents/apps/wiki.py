"""Pages and databases. Each gives the agent `edit`, `view` or `none` as its access."""

from ninefold.envs.agents.apps.toolkit import App, has_words, only, paged
from ninefold.envs.agents.apps.world import Record, World
from ninefold.envs.types import STRING, ToolError

APP = App("wiki")
_VALUES = {"type": "object"}


@APP.tool("Find pages by words.", "cursor", query=STRING, cursor=STRING)
def search(world: World, query: str, cursor: str | None = None) -> Record:
    words = query.lower().split()

    def wanted(page: Record) -> bool:
        return page["access"] != "none" and has_words(words, page["title"], page["text"])

    return paged(world.every("page"), cursor, wanted, only("title"))


@APP.tool("Show a page.", id=STRING)
def read(world: World, id: str) -> Record:
    return _allowed(world.get("page", id), "view", "edit")


@APP.tool("Make a page.", title=STRING, text=STRING)
def create(world: World, title: str, text: str) -> Record:
    if any(page["title"].lower() == title.lower() for page in world.every("page")):
        raise ToolError("a page has that title already")
    return only()(world.create("page", {"title": title, "text": text, "access": "edit"}))


@APP.tool("Replace a page's text.", id=STRING, text=STRING)
def rewrite(world: World, id: str, text: str) -> Record:
    world.update("page", _allowed(world.get("page", id), "edit")["id"], {"text": text})
    return {"id": id}


@APP.tool("List the databases and their columns.")
def databases(world: World) -> Record:
    return {base["id"]: base["columns"] for base in world.every("database") if base["access"] != "none"}


@APP.tool("List the rows that have these values.", "where cursor", database=STRING, where=_VALUES, cursor=STRING)
def query(world: World, database: str, where: Record | None = None, cursor: str | None = None) -> Record:
    base = _allowed(world.get("database", database), "view", "edit")
    values = _checked(base, where or {}).items() | {("database", database)}
    return paged(world.every("row"), cursor, lambda row: values <= row.items(), only(*base["columns"]))


@APP.tool("Add a row, with a value for every column.", database=STRING, values=_VALUES)
def insert(world: World, database: str, values: Record) -> Record:
    base = _allowed(world.get("database", database), "edit")
    if missing := [column for column in base["columns"] if column not in _checked(base, values)]:
        raise ToolError(f"{missing[0]} needs a value")
    return only()(world.create("row", {"database": database, **values}))


@APP.tool("Change some of a row's values.", id=STRING, values=_VALUES)
def update(world: World, id: str, values: Record) -> Record:
    base = _allowed(world.get("database", world.get("row", id)["database"]), "edit")
    world.update("row", id, _checked(base, values))
    return {"id": id}


def _allowed(record: Record, *levels: str) -> Record:
    if record["access"] not in levels:
        raise ToolError("permission denied")
    return record


def _checked(base: Record, values: Record) -> Record:
    """A column holds `text`, an `integer`, or one of a list of words."""
    for column, value in values.items():
        if (kind := base["columns"].get(column)) is None:
            raise ToolError(f"the columns are {', '.join(base['columns'])}")
        if isinstance(kind, list) and value not in kind:
            raise ToolError(f"{column} must be one of {', '.join(kind)}")
        if type(value) is not (int if kind == "integer" else str):
            raise ToolError(f"{column} must be of type {kind}")
    return values

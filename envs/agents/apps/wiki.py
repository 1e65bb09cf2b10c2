"""Pages and databases. Each gives the agent `edit`, `view` or `none` as its access."""

from typing import Annotated

from ninefold.envs.agents.apps.toolkit import App, has_words, paged, select_fields
from ninefold.envs.agents.apps.world import Record
from ninefold.envs.tools import Schema, tool
from ninefold.envs.types import ToolError

Values = Annotated[Record, Schema(type="object")]
"""A row's values, by column."""


class WikiApp(App):
    """The tools for pages and databases."""

    @tool
    def wiki_search(self, query: str, cursor: str | None = None) -> Record:
        """Find pages by words."""
        words = query.lower().split()

        def wanted(page: Record) -> bool:
            return page["access"] != "none" and has_words(words, page["title"], page["text"])

        return paged(self.world.every("page"), cursor, wanted, select_fields("title"))

    @tool
    def wiki_read(self, id: str) -> Record:
        """Show a page."""
        return self._permitted("page", id, "view", "edit")

    @tool
    def wiki_create(self, title: str, text: str) -> Record:
        """Make a page."""
        if any(page["title"].lower() == title.lower() for page in self.world.every("page")):
            raise ToolError("a page has that title already")
        page = self.world.create("page", {"title": title, "text": text, "access": "edit"})
        return {"id": page["id"]}

    @tool
    def wiki_rewrite(self, id: str, text: str) -> Record:
        """Replace a page's text."""
        self._permitted("page", id, "edit")
        self.world.update("page", id, {"text": text})
        return {"id": id}

    @tool
    def wiki_databases(self) -> Record:
        """List the databases and their columns."""
        return {table["id"]: table["columns"] for table in self.world.every("database") if table["access"] != "none"}

    @tool
    def wiki_query(self, database: str, where: Values | None = None, cursor: str | None = None) -> Record:
        """List the rows that have these values."""
        table = self._permitted("database", database, "view", "edit")
        where = where or {}
        _check_values(table, where)
        wanted = where.items() | {("database", database)}
        return paged(
            self.world.every("row"), cursor, lambda row: wanted <= row.items(), select_fields(*table["columns"])
        )

    @tool
    def wiki_insert(self, database: str, values: Values) -> Record:
        """Add a row, with a value for every column."""
        table = self._permitted("database", database, "edit")
        _check_values(table, values)
        for column in table["columns"]:
            if column not in values:
                raise ToolError(f"{column} needs a value")
        row = self.world.create("row", {"database": database, **values})
        return {"id": row["id"]}

    @tool
    def wiki_update(self, id: str, values: Values) -> Record:
        """Change some of a row's values."""
        table = self._permitted("database", self.world.get("row", id)["database"], "edit")
        _check_values(table, values)
        self.world.update("row", id, values)
        return {"id": id}

    def _permitted(self, kind: str, id: str, *access: str) -> Record:
        """Return a page or a database, if the agent has one of these kinds of access to it."""
        record = self.world.get(kind, id)
        if record["access"] not in access:
            raise ToolError("permission denied")
        return record


def _check_values(table: Record, values: Record) -> None:
    """Refuse values that do not fit their columns. A column holds `text`, an `integer`, or one of a list of words."""
    for column, value in values.items():
        kind = table["columns"].get(column)
        if kind is None:
            raise ToolError(f"the columns are {', '.join(table['columns'])}")
        if isinstance(kind, list) and value not in kind:
            raise ToolError(f"{column} must be one of {', '.join(kind)}")
        if type(value) is not (int if kind == "integer" else str):
            raise ToolError(f"{column} must be of type {kind}")

"""Finding the code in a reply."""

import ast
import re
import textwrap
import warnings
from typing import NamedTuple

_FENCED = re.compile(r"^([ \t]*)```[ \t]*([\w+#.-]*)[ \t]*\r?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PYTHON = re.compile(r"(py|python|pypy)[\d.]*")
_STATEMENT = re.compile(r"(?m)^[ \t]*(def \w+\s*\(|class \w+\s*[:(]|import \w+$|from [\w.]+ import |print\()")
_CODE_NODES = (ast.Call, ast.FunctionDef, ast.ClassDef, ast.Return, ast.Raise, ast.Assign, ast.Import, ast.ImportFrom)


class CodeBlock(NamedTuple):
    """A fenced block of Markdown."""

    language: str
    code: str


def fenced_blocks(reply: str) -> list[CodeBlock]:
    """Return the reply's fenced blocks, without the indentation that a list item gives them."""
    blocks = []
    for indent, language, code in _FENCED.findall(reply):
        blocks.append(CodeBlock(language.lower(), re.sub(f"(?m)^{indent}", "", code)))
    return blocks


def fenced(code: str) -> str:
    """Wrap Python code in a Markdown fence, as a reply would."""
    return f"```python\n{code.strip()}\n```"


def python_blocks(reply: str) -> list[str]:
    """Return the blocks marked as Python, or else the unmarked ones that look like it, or else the whole reply."""
    blocks = fenced_blocks(reply)
    marked = [block.code for block in blocks if _PYTHON.fullmatch(block.language) and block.code.strip()]
    if marked:
        return marked
    unmarked = [block.code for block in blocks if not block.language] if blocks else [reply]
    return [code for code in unmarked if _looks_like_python(code)]


def parse_python(source: str) -> ast.Module | None:
    """Return the source's syntax tree, or None if it is not Python 3. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _looks_like_python(text: str) -> bool:
    """Whether the text is meant as code. Parsing cannot tell: `Answer: 3` parses, and code with a typo does not."""
    tree = parse_python(textwrap.dedent(text))
    if tree is None:
        return _STATEMENT.search(text) is not None
    return any(isinstance(node, _CODE_NODES) for node in ast.walk(tree))

"""Coding tasks from rows. Functions, in HumanEval's and MBPP's layouts, are read here."""

import ast
from typing import Any

from ninefold.data.keys import text_key
from ninefold.data.reading.cells import parse_nested, text_field
from ninefold.envs.coding.functions import Functions, completion_task
from ninefold.envs.coding.program_rows import program_task
from ninefold.envs.types import Task


def coding_task(row: dict[str, Any]) -> Task | None:
    """Return the row's coding task, or None if it is in no coding layout."""
    if row.get("plus_input") is not None:
        raise ValueError(
            "`plus_input` holds inputs with no expected results; use the layout of evalplus/humanevalplus or "
            "evalplus/mbppplus on the hub, which has those tests in `test`"
        )
    if row.get("entry_point") is not None:
        return _from_humaneval(row)
    if row.get("test_list") is not None:
        return _from_mbpp(row)
    return program_task(row)


def _from_humaneval(row: dict[str, Any]) -> Task:
    """Read a row in HumanEval's layout."""
    name = text_field(row, "entry_point")
    stub = text_field(row, "prompt")
    body = text_field(row, "canonical_solution")
    tests = text_field(row, "test")
    if not name.isidentifier():
        raise ValueError("`entry_point` must be a function's name")
    return completion_task(name, stub, body, f"{tests}\ncheck({name})\n")


def _from_mbpp(row: dict[str, Any]) -> Task:
    """Read a row in MBPP's layout. The prompt shows the first test, since nothing else names the function."""
    text = text_field(row, "text", "prompt")
    code = text_field(row, "code").replace("\r\n", "\n")
    imports = _lines(row, "test_imports")
    asserts = _lines(row, "test_list")
    challenge_asserts = _lines(row, "challenge_test_list")

    defined = _function_names(code, "code")
    first_test = _parse(asserts[0] if asserts else "", "test_list")
    called = [node.id for node in ast.walk(first_test) if isinstance(node, ast.Name) and node.id in defined]
    if not called:
        raise ValueError("the first of `test_list` must call a function that `code` defines")
    name = called[0]

    setup = _lines(row, "test_setup_code")
    tests = "\n".join([*imports, *setup, *asserts, *challenge_asserts, *_plus_tests(row, name)])
    prompt = f"{text}\nReply with the code. It must pass tests such as this one:\n\n```python\n{asserts[0]}\n```"
    data = {"name": name, "preamble": "", "solution": code, "tests": tests}
    return Task(Functions.name, text_key(text), prompt, data)


def _plus_tests(row: dict[str, Any], name: str) -> list[str]:
    """Return the further tests that MBPP+ has as a script in `test`. Some copies wrap them in HumanEval's `check`."""
    if not row.get("test"):
        return []
    script = "\n".join(_lines(row, "test"))
    if "check" in _function_names(script, "test") and name != "check":
        return [script, f"check({name})"]
    return [script]


def _function_names(source: str, key: str) -> set[str]:
    return {node.name for node in _parse(source, key).body if isinstance(node, ast.FunctionDef)}


def _lines(row: dict[str, Any], key: str) -> list[str]:
    value = parse_nested(row.get(key)) or []
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"`{key}` must be a list of texts")
    return lines


def _parse(source: str, key: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"`{key}` is not Python ({error})") from None

"""Program tasks from rows in the layouts of APPS, TACO, CodeContests and verl, or with a plain list of tests."""

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from ninefold.data.keys import key_of
from ninefold.data.layouts.program_tests import cells_with_tests
from ninefold.data.messages import listed_messages, plain_message, refuse_media
from ninefold.data.reading.values import Row, first_key, nested, text_field
from ninefold.data.shapes import system_of
from ninefold.envs.coding import replies
from ninefold.envs.coding.outputs import DEFAULT_TOLERANCE, tolerance_of
from ninefold.envs.coding.programs import Programs
from ninefold.envs.types import Task

_STATEMENT = ("question", "problem", "prompt", "description", "problem_statement", "question_content", "instruction")
_SOLUTIONS = ("solutions", "solution", "gold_standard_solution", "canonical_solution", "code")
_PYTHON_3 = (3, "python", "python3", "python 3", "py")
"""CodeContests numbers its languages."""
_MOST_SOLUTIONS = 5
_ANY_ANSWER = re.compile(
    r"\b(multiple|several|many|more than one)\b[^.]{0,100}(?<!not )\b(print|output|return) any\b"
    r"|(?<!not )\b(print|output|return) any (one )?of them\b"
    r"|\b(print|output|return)(ed)?( \w+){0,3} in (any|arbitrary) order\b",
    re.IGNORECASE,
)


@dataclass
class _Tests:
    """A row's tests, as they are written in it."""

    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    function: str | None = None


def program_task(row: Row) -> Task | None:
    """The row's task, or None if the row has no tests."""
    columns = cells_with_tests(row)
    if not columns:
        return None
    refuse_media(row)
    _refuse_other_judging(row)
    tests = _Tests(function=_function_in(row))
    for name, value in columns.items():
        _add_tests(tests, name, value)
    system, statement, is_whole_prompt = _statement(row)
    if allowed := _ANY_ANSWER.search(statement):
        raise ValueError(
            f"it has several right outputs ({allowed[0][-40:]!r}), and only the one in its row would be paid"
        )
    if tests.function is None:
        inputs = [_as_text(given) for given in tests.inputs]
        outputs = [_as_text(expected) for expected in tests.outputs]
        tolerance = tolerance_of(statement, outputs)
    else:
        inputs, outputs = _as_calls(tests)
        tolerance = tolerance_of(statement, []) or DEFAULT_TOLERANCE
    data = {
        "inputs": inputs,
        "outputs": outputs,
        "function": tests.function,
        "tolerance": tolerance,
        "solutions": _solutions(row),
    }
    parts = [statement, *_request(row, statement, tests.function, is_whole_prompt)]
    return Task(Programs.name, key_of(statement), "\n\n".join(filter(None, parts)), data).with_system(system)


def _refuse_other_judging(row: Row) -> None:
    """Refuses a problem that is not judged by a Python program's standard output alone."""
    for name in ("input_file", "output_file", "checker", "generated_checker", "interactor", "interaction_format"):
        if row.get(name) and row[name] not in ("stdin", "stdout"):
            raise ValueError(f"`{name}` is set, and a program can only be judged by comparing its standard output")
    info = nested(row.get("verification_info"))
    language = info.get("language") if isinstance(info, dict) else row.get("programming_language")
    if isinstance(language, str) and language.lower() not in ("", *_PYTHON_3):
        raise ValueError(f"it asks for {language[:40]}, and programs are run as Python 3")


def _function_in(holder: Row) -> str | None:
    metadata = nested(holder.get("metadata"))
    name = holder.get("fn_name") or (metadata.get("func_name") if isinstance(metadata, dict) else None)
    return str(name) if name else None


def _add_tests(tests: _Tests, column: str, value: Any) -> None:
    value = _decoded(value)
    if isinstance(value, dict):
        tests.function = _function_in(value) or tests.function
    match value:
        case None | "" | []:
            pass
        case {"test_cases": cases} if cases is not None:
            _add_tests(tests, column, cases)
        case {"inputs": list(inputs), "outputs": list(outputs)} | {"input": list(inputs), "output": list(outputs)}:
            if len(inputs) != len(outputs):
                raise ValueError(f"`{column}` has {len(inputs)} inputs and {len(outputs)} outputs")
            tests.inputs += inputs
            tests.outputs += outputs
        case list(cases):
            for case in cases:
                _add_test(tests, column, case)
        case _:
            _add_test(tests, column, value)


def _add_test(tests: _Tests, column: str, case: Any) -> None:
    given = first_key(case, "input", "stdin") if isinstance(case, dict) else None
    expected = first_key(case, "output", "expected_output", "stdout", "expected") if given else None
    if given is None or expected is None:
        raise ValueError(
            f"`{column}` must be JSON with the lists `inputs` and `outputs`, or a list of objects with `input` and "
            "`output`; tests that are code need MBPP's or HumanEval's layout"
        )
    tests.function = _function_in(case) or tests.function
    if case.get("testtype") == "functional" and tests.function is None:
        raise ValueError(f"`{column}` has tests of a function, and no `fn_name`")
    tests.inputs.append(case[given])
    tests.outputs.append(case[expected])


def _decoded(value: Any) -> Any:
    """The value of a cell, whose JSON some files encode twice."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        return nested(_json(value))
    return nested(value)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"a test holds {text[:40]!r}, which is not JSON") from None


def _as_text(value: Any) -> str:
    """A test's standard input or output, which may be given as a list of lines."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError("each test's input and output must be text or a list of lines, unless there is a `fn_name`")
    return "".join(str(line).rstrip("\r\n") + "\n" for line in lines)


def _as_calls(tests: _Tests) -> tuple[list[Any], list[Any]]:
    """Each test's arguments and result. Some files have them as text, with one JSON value to a line."""
    if not all(isinstance(value, str) for value in [*tests.inputs, *tests.outputs]):
        return tests.inputs, tests.outputs
    inputs = [[_json(line) for line in text.split("\n") if line.strip()] for text in tests.inputs]
    return inputs, [_json(text) for text in tests.outputs]


def _statement(row: Row) -> tuple[str, str, bool]:
    """The system text, the problem, and whether the row has them as messages, which are a finished prompt."""
    system = system_of(row)
    key = first_key(row, *_STATEMENT, "messages")
    messages = [plain_message(raw) for raw in listed_messages(row[key])] if key else []
    if not messages:
        statement = text_field(row, *_STATEMENT).strip()
        sections = [name for name in ("context", "input_format", "output_format", "constraints") if row.get(name)]
        added = [f"{name.replace('_', ' ').capitalize()}:\n{text_field(row, name).strip()}" for name in sections]
        return system, "\n\n".join([statement, *added]), False
    if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise ValueError(f"`{key}` must be one user message, with or without a system message before it")
    *before, statement = (text_field(message, "content").strip() for message in messages)
    return "\n\n".join(filter(None, [system, *before])), statement, True


def _request(row: Row, statement: str, function: str | None, is_whole_prompt: bool) -> list[str]:
    """What the prompt must add to the statement, for a reply to be judged fairly."""
    parts = []
    starter = str(row.get("starter_code") or "").strip()
    if starter and starter not in statement:
        parts.append(f"Start from this code:\n\n{replies.fenced(starter)}")
    if function is None and not is_whole_prompt:
        parts.append(
            "Reply with a Python 3 program, in one code block, that reads standard input and prints the answer."
        )
    if function is not None and not (is_whole_prompt and function in statement):
        parts.append(f"Reply with Python 3 code, in one code block, that defines `{function}`.")
    return parts


def _solutions(row: Row) -> list[str]:
    """The row's first few solutions that parse as Python 3."""
    key = next((name for name in _SOLUTIONS if row.get(name)), None)
    match nested(row[key]) if key else []:
        case {"language": list(languages), "solution": list(sources)}:
            listed = [source for language, source in zip(languages, sources, strict=False) if _is_python(language)]
        case list(entries):
            listed = [
                entry.get("solution", entry.get("code")) if isinstance(entry, dict) else entry for entry in entries
            ]
        case other:
            listed = [other]
    programs = (_unfenced(text).replace("\r\n", "\n") for text in listed if isinstance(text, str) and text.strip())
    return list(itertools.islice(filter(replies.parsed, programs), _MOST_SOLUTIONS))


def _is_python(language: Any) -> bool:
    return (language.lower() if isinstance(language, str) else language) in _PYTHON_3


def _unfenced(solution: str) -> str:
    blocks = replies.python_blocks(solution) if "```" in solution and not replies.parsed(solution) else []
    return blocks[-1] if blocks else solution

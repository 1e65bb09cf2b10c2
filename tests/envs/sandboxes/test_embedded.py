import pytest

from ninefold.envs.sandboxes.embedded import IntegerResults, call_on_integers


def run(body):
    return call_on_integers(f"def f(x):\n    {body}\n", "f", (1, 2))


def test_gives_a_result_for_each_input():
    assert run("return x * 3") == IntegerResults((3, 6))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("while True: pass", "TimeoutError"),
        ("return len('a' * 10**10)", "MemoryError"),
        ("return f(x)", "RecursionError"),
        ("return (", "SyntaxError"),
    ],
)
def test_the_policys_own_fault_is_an_outcome_and_the_next_call_works(body, error):
    assert run(body).error == error
    assert run(f"return x  # after {error}") == IntegerResults((1, 2))


def test_code_cannot_reach_files(tmp_path):
    (tmp_path / "secret").write_text("7")
    assert run(f"return int(open({str(tmp_path / 'secret')!r}).read())").error
    assert run(f"return open({str(tmp_path / 'new')!r}, 'w').write('x')").error
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("value", ["True", "1.0", "'1'"])
def test_only_an_exact_integer_is_a_result(value):
    assert run(f"return {value}").values == (None, None)

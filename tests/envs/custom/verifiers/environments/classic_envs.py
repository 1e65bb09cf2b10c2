"""Small environments in the API of verifiers before 0.4."""

import verifiers as vf
from datasets import Dataset

FEW_SHOT = [{"role": "user", "content": "Double 50."}, {"role": "assistant", "content": "100"}]


def dataset(numbers):
    return Dataset.from_list([{"question": f"Double {number}.", "answer": str(2 * number)} for number in numbers])


def right(parser, completion, answer):
    return float(parser.parse_answer(completion) == answer)


def brief(completion):
    return 1 / len(completion)


def fragile(completion):
    return float(completion[-1]["content"])


def best_of_group(completions) -> list[float]:
    return [1.0] * len(completions)


async def multiply(a: int, b: int) -> str:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return str(a * b)


class Guess(vf.MultiTurnEnv):
    @vf.stop
    async def guessed(self, state):
        return bool(state["trajectory"]) and self.parser.parse_answer(state["trajectory"][-1]["completion"]) == "6"

    async def env_response(self, messages, state, **_):
        return [{"role": "user", "content": f"Not {self.parser.parse_answer(messages)}."}]


def load_environment(kind="single"):
    parser = vf.ThinkParser() if kind == "thinking" else vf.Parser()
    functions = {"fragile": [fragile, brief], "group": [right, best_of_group], "group metric": [right, best_of_group]}
    weights = {"fragile": [1, 0], "group metric": [1, 0]}
    rubric = vf.Rubric(funcs=functions.get(kind, [right, brief]), weights=weights.get(kind, [1, 0.5]), parser=parser)
    common = {"dataset": dataset(range(3, 30)), "eval_dataset": dataset(range(30, 34)), "parser": parser}
    common |= {"rubric": rubric, "system_prompt": "Be exact.", "few_shot": FEW_SHOT}
    if kind == "tools":
        return vf.ToolEnv(tools=[multiply], max_turns=3, **common)
    if kind in ("multi", "thinking"):
        return Guess(max_turns=3, **common)
    if kind == "several":
        return vf.EnvGroup([load_environment("tools"), load_environment("single")], env_names=["tools", "single"])
    return vf.SingleTurnEnv(**common)

"""The names that columns go by."""

import functools
import re

QUESTION = ("question", "problem", "prompt", "query", "instruction", "input")
ANSWER = ("answer", "final_answer", "ground_truth", "solution", "completion", "response", "output", "target", "answers")
MESSAGES = ("messages", "conversations", "conversation")
MAPPABLE = (
    *("question", "answer", "context", "choices", "corpus", "system", "messages", "tools", "prompt", "completion"),
    *("brief", "mentions", "reference", "entry_point", "canonical_solution", "test", "text", "code", "test_list"),
)
_OTHERS = ("reward_model", "options", "test_imports", "test_setup_code", "challenge_test_list")
KNOWN = frozenset((*QUESTION, *ANSWER, *MESSAGES, *MAPPABLE, *_OTHERS, "env", "key", "data", "level", "task"))


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    """` Ground Truth`, `ground-truth` and `groundTruth` are all `ground_truth`."""
    plain = re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip())
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).casefold()
    return spaced if spaced in KNOWN else plain.casefold()

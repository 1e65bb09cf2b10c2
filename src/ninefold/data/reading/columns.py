"""The names that columns go by. Of each list, the first that a row has is used."""

import functools
import re

QUESTION = ("question", "problem", "prompt", "query", "instruction", "input")
ANSWER = ("answer", "final_answer", "ground_truth", "solution", "completion", "response", "output", "target", "answers")
MESSAGES = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
"""Every one of these is shown."""
MAPPABLE = (
    *("question", "answer", "answers", "solution", "context", "choices", "corpus", "system"),
    *("messages", "tools", "prompt", "completion"),
    *("brief", "mentions", "reference", "entry_point", "canonical_solution", "test", "text", "code", "test_list"),
)
_OTHERS = ("reward_model", "options", "test_imports", "test_setup_code", "challenge_test_list")
KNOWN = frozenset((*QUESTION, *ANSWER, *MESSAGES, *MAPPABLE, *_OTHERS, "env", "key", "data", "level", "task"))
READ_BY_NAME = KNOWN | {
    *("input_output", "solutions", "starter_code", "fn_name", "tests", "test_cases", "verification_info"),
    *("public_tests", "private_tests", "generated_tests", "description", "input_format", "output_format"),
    *("functions", "history", *SYSTEM, "chosen", "reasoning", "reasoning_content", "weight"),
}
"""What the layouts other than questions make use of. Any other column of theirs is logged as unused."""

# The rest are for question rows alone.
STEM = ("question_stem", "stem", "ctx", "goal", "sentence")
"""What stands for the question in a row that has choices."""
STORY = ("context", "body", "passage", "story", "article", "paragraph", "premise", "table_title", "table")
"""Every one of these is shown."""
CHOICES = ("choices", "options", "answer_choices", "answer_options", "endings")
EXACT_ANSWER = ("answer", "final_answer", "ground_truth", "correct_answer", "expected_answer", "gold_answer")
CHOICE_LABEL = ("answerkey", "answer_key", "answer_letter")
CHOICE_ANSWER = (
    *CHOICE_LABEL,
    *("correct", "correct_option", "correct_choice", "correct_index", "answer_idx", "answer_index", "cop"),
)
ACCEPTED = ("answers", "golden_answers", "gold_answers", "accepted_answers", "possible_answers")
ALIASES = ("aliases", "answer_aliases", "alternative_answers")
SOLUTION = ("solution", "generated_solution", "rationale", "explanation", "exp", "steps", "cot", "cot_content")
REPLY = ("completion", "response", "output")
THINKING = ("reasoning_content", "reasoning", "thinking")
VERDICT = ("label", "is_correct", "correct", "correctness", "is_right", "verdict", "passed", "kto_tag", "desirable")
"""What may say that a row's reply is wrong, with a no."""
REWARD = ("reward", "score", "acc", "accuracy")
"""What may say so with a number that is not above 0."""


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    """` Ground Truth`, `ground-truth` and `groundTruth` are all `ground_truth`."""
    plain = re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip())
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).casefold()
    return spaced if spaced in KNOWN else plain.casefold()

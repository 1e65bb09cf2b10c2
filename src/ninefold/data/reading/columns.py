"""The column names that Ninefold recognises. Of each tuple, the first that a row has is used."""

import functools
import re

QUESTION = ("question", "problem", "prompt", "query", "instruction", "input")
ANSWER = ("answer", "final_answer", "ground_truth", "solution", "completion", "response", "output", "target", "answers")
MESSAGES = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
"""Every one of these that a row has goes into the system message."""
MAPPABLE = (
    *("question", "answer", "answers", "solution", "context", "choices", "corpus", "system", "images"),
    *("messages", "tools", "prompt", "completion"),
    *("brief", "mentions", "reference", "entry_point", "canonical_solution", "test", "text", "code", "test_list"),
)
"""The names that `data.columns` has a key for."""
_OTHER_KNOWN = ("reward_model", "options", "test_imports", "test_setup_code", "challenge_test_list")
KNOWN = frozenset((*QUESTION, *ANSWER, *MESSAGES, *MAPPABLE, *_OTHER_KNOWN, "env", "key", "data", "level", "task"))
"""The names that mark a line as a CSV file's header, or an object as a row."""
READ_BY_NAME = KNOWN | {
    *("input_output", "solutions", "starter_code", "fn_name", "tests", "test_cases", "verification_info"),
    *("public_tests", "private_tests", "generated_tests", "description", "input_format", "output_format"),
    *("functions", "history", *SYSTEM, "chosen", "reasoning", "reasoning_content", "weight"),
}
"""The columns that layouts other than questions use. Any other column of such a row is logged as unused."""

# The rest are for question rows alone.
STEM = ("question_stem", "stem", "ctx", "goal", "sentence")
"""What stands for the question in a row that has choices."""
PASSAGE = ("context", "body", "passage", "story", "article", "paragraph", "premise", "table_title", "table")
"""Passages and tables. Every one of these that a row has goes into the prompt."""
CHOICES = ("choices", "options", "answer_choices", "answer_options", "endings")
EXACT_ANSWER = ("answer", "final_answer", "ground_truth", "correct_answer", "expected_answer", "gold_answer")
CHOICE_LABEL = ("answerkey", "answer_key", "answer_letter")
"""These name the right choice by its label, even where that is a number."""
CHOICE_ANSWER = (
    *CHOICE_LABEL,
    *("correct", "correct_option", "correct_choice", "correct_index", "answer_idx", "answer_index", "cop"),
)
ACCEPTED = ("answers", "golden_answers", "gold_answers", "accepted_answers", "possible_answers")
"""Lists of answers, of which a reply may give any one."""
ALIASES = ("aliases", "answer_aliases", "alternative_answers")
SOLUTION = ("solution", "generated_solution", "rationale", "explanation", "exp", "steps", "cot", "cot_content")
REPLY = ("completion", "response", "output")
THINKING = ("reasoning_content", "reasoning", "thinking")
VERDICT = ("label", "is_correct", "correct", "correctness", "is_right", "verdict", "passed", "kto_tag", "desirable")
"""A false value in one of these marks the row's reply as wrong."""
REWARD = ("reward", "score", "acc", "accuracy")
"""A number that is not above 0 in one of these marks the row's reply as wrong."""


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return a column's name in its standard form: ` Ground Truth` and `groundTruth` are both `ground_truth`."""
    plain = re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip())
    split_at_capitals = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).casefold()
    return split_at_capitals if split_at_capitals in KNOWN else plain.casefold()

"""The versions of Ninefold's own stages, environments and graders, which are part of stages' fingerprints.

When a change gives another result for the same settings, add a line that says what it is. That raises the version, the
stages that it touches are redone, and the log quotes the line. Add one too if a setting's default changes and finished
stages may date from before that setting existed. Never remove a line.
"""

_FAILURES = "an episode that crashes scores 0, and is no longer left out"
_QUESTIONS = "it no longer pays for an unworked expression or a restated question, and reads more forms of an answer"
_ANSWER_FORMAT = "`answer_format` states how to answer"
_ARGUMENTS = "tools take null, unions and free-form objects under every call format"
_NAMES = "a harness no longer gives your tools synonyms"

PROMPTS = ["with no system prompt, the chat template writes its own"]

FRAMING = ["turns are framed and encoded as the model's own template and tokenizer do it"]
"""Only for a pretrained model."""

QAT_START = ["weights that lie midway between two MXFP4 values no longer jump at the first update"]
"""Only for a pretrained model that is trained with QAT."""

K3_MINI = ["it mixes attention residuals twice in a layer, and has K3's low-rank queries, shared key and epsilon"]
"""Only for `model=k3_mini`."""

MODULES = [_NAMES]
"""Only for a run with harness modules."""

STAGES: dict[str, list[str]] = {
    "pretrain": ["a longer context takes a smaller share of the steps, unless `pretrain.shares` says otherwise"],
    "teacher": ["a reasoning model's thinking, and a cut-off reply, are not taken for an answer"],
    "sft": ["a reasoning model is not trained to leave its thinking empty"],
    "expert": [_FAILURES],
    "joint": [_FAILURES],
    "trajectories": [_FAILURES],
    "mopd": [_FAILURES],
    "export": ["it has the chat template, the sampling defaults and the end tokens that it was trained with"],
    "eval": [_FAILURES],
}
"""By the first word of a stage's name. One that is not here is at version 1."""

ENVIRONMENTS: dict[str, list[str]] = {
    "research": [_ANSWER_FORMAT],
    "gym": [_ANSWER_FORMAT],
    "Env": ["the `system` that generate() returns is shown", _ARGUMENTS, _NAMES],
    "McpEnv": ["results and errors follow the MCP specification, and no call is repeated", _ARGUMENTS, _NAMES],
}
"""What a policy or a solver sees. By a built-in environment's name, or by the class that a user's extends."""

GRADERS: dict[str, list[str]] = {
    "reasoning": [_QUESTIONS],
    "word_problem": [_QUESTIONS],
    "research": [_QUESTIONS],
    "gym": ["it reads boxed answers, and no longer runs a reply as code or pays for a near miss"],
    "function": ["it compares results that are not plain data, and scores code that no sandbox here can run 0"],
    "harbor": ["it pays nothing for an early exit, a skip or a patched runner"],
}
"""How a built-in environment scores an episode."""

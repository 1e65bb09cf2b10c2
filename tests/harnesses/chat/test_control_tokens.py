"""Text is encoded as the model's own tokenizer encodes it, except that it never becomes a control token."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ninefold.harnesses.messages import Opening
from ninefold.harnesses.tokens.control_tokens import ControlTokens
from ninefold.harnesses.tokens.renderer import Renderer
from support.templates import tokenizer_for

TURNS = "{% for m in messages %}<|go|>{{ m.role }}HEADER{{ m.content }}</s>{% endfor %}<|go|>assistant"
PLAIN = TURNS.replace("HEADER", "<|text|>") + "<|text|>"
HEADED = TURNS.replace("HEADER", "{{ '<|lane|>reply<|text|>' if m.role == 'assistant' else '<|text|>' }}")
TALK = [("system", "Be short."), ("user", "A herb?"), ("assistant", "Sage and    lovage."), ("user", " More.")]


def assert_as_transformers(tokenizer):
    renderer = Renderer(tokenizer)
    system, question, reply, follow_up = (text for _, text in TALK)
    tokens = renderer.opening(Opening(system, question)) + renderer.turn((reply,)) + renderer.observation((follow_up,))
    messages = [{"role": role, "content": content} for role, content in TALK]
    assert tokens == tokenizer.apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize("sentencepiece", [None, "first", "always"])
@pytest.mark.parametrize("template", [PLAIN, HEADED])
def test_spaces_headers_and_added_words_are_as_transformers_has_them(template, sentencepiece):
    tokenizer = tokenizer_for(template, sentencepiece)
    assert_as_transformers(tokenizer)
    tokenizer.add_tokens(["lovage", "    "])
    assert_as_transformers(tokenizer)


def test_a_token_that_swallows_white_space_still_does():
    tokenizer = tokenizer_for(PLAIN.replace("<|text|>", " <text>\n{{ '' }}"))
    tokenizer.add_tokens([AddedToken("<text>", lstrip=True, rstrip=True, special=True)])
    assert_as_transformers(tokenizer)


def test_a_unigram_model_cannot_make_a_control_token_from_text():
    pieces = ["<unk>", "</s>", *"</s>a"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    control = ControlTokens(tokenizer, "")
    assert control.encode(control.guard("a</s>") + "</s>") == [6, 2, 3, 4, 5, 1]

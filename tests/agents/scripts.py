"""A tokenizer with a tool-calling template, and a sampler that says what it is told to."""

import json
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from replay import Experience, Sampling
from replay.agents.player import Prompt
from replay.samplers import Sampler
from trainers import load_config
from trainers.data.episodes import build_player

# In Qwen3's format, and like it, this drops the reasoning from before the last user message.
TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\n<tool_call><args-json-object>' }}
{%- for t in tools %} {{ t.function.name }}{% endfor %}{{ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning_content and loop.index0 > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
ASK = [{"role": "user", "content": "Q"}]


def tokenizer(template=TEMPLATE, special=("<|im_end|>", "<|im_start|>", "<note>")):
    """One token for each character. The first of `special` ends a turn, and has id 0."""
    pieces = dict.fromkeys([*special, "<unknown>", *string.printable, *template])
    core = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, unk_token="<unknown>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token=special[0], bos_token="")


WORDS = tokenizer()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script(Sampler):
    """Gives `replies` in turn, or what one function makes of the prompt's text. One that ends in ... is cut off."""

    def __init__(self, *replies, words=WORDS):
        self.replies, self.words, self.requests, self.batches = list(replies), words, [], []

    def generate(self, requests):
        self.requests += requests
        self.batches.append(len(requests))
        return list(map(self._say, requests))

    def _say(self, request):
        text = self.replies[0](self.words.decode(request.prompt)) if callable(self.replies[0]) else self.replies.pop(0)
        if text is None:
            return None
        is_cut, stop = text.endswith("..."), next((each for each in request.stop if text.endswith(each)), None)
        reply = self.words.encode(text, add_special_tokens=False) + ([] if is_cut or stop else [0])
        return Experience(
            tokens=[*request.prompt, *reply],
            prompt_length=len(request.prompt),
            logprobs=[-1.0] * len(reply),
            sampling=request.sampling,
            finish_reason="length" if is_cut else "stop",
            stop_reason=stop,
        )

    def push(self, policy, version):
        raise NotImplementedError

    def take_metrics(self):
        raise NotImplementedError


def player_for(sampler, *settings, columns=()):
    config = load_config(None, settings)
    return build_player(config, sampler, sampler.words, [0], columns)


def play(sampler, *settings, rows=({},), content=ASK):
    player = player_for(sampler, *settings, columns=rows[0])
    tokens = sampler.words.apply_chat_template(content, add_generation_prompt=True, return_dict=False)
    try:
        return player.play([(Prompt(content, tokens, row, f"row {n}"), n) for n, row in enumerate(rows)], Sampling())
    finally:
        player.close()


def trained_text(episode, words=WORDS):
    return "".join(words.decode(each.tokens[each.prompt_length :][each.action_mask]) for each in episode.experiences)

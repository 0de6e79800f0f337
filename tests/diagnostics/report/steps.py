"""A scored step with faults planted at known places, and a reader for the pages that show it."""

import json
from dataclasses import replace
from functools import cache
from html.parser import HTMLParser

import torch

import replay
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences

MARKUP = '</script><img src=x onerror="document.title=1"><b>\x1b[31m\u202e{{ 7 * 7 }}'
BAD_SAMPLE, BAD_INDEX, BAD_GAP = 4, 3, -2.0
BAD_LAYER, BAD_POSITIONS = 2, slice(1, 3)


class Tokenizer:
    """Spells the token with the planted gap as markup."""

    def decode(self, ids):
        worst = experiences()[BAD_SAMPLE]
        special = int(worst.tokens[worst.prompt_length + BAD_INDEX])
        return "".join(MARKUP if token == special else f" t{token}" for token in ids)


@cache
def model():
    return tiny_model()


@cache
def experiences():
    planted = []
    for index, experience in enumerate(sample_experiences(model(), lengths=(5, 9))):
        logprobs, routes = experience.logprobs.clone(), experience.routed_experts.clone()
        logprobs[BAD_INDEX] += BAD_GAP * (index == BAD_SAMPLE)
        routes[BAD_POSITIONS, BAD_LAYER] = (routes[BAD_POSITIONS, BAD_LAYER] + 1) % model().config.num_experts
        planted.append(replace(experience, logprobs=logprobs, routed_experts=routes, origin=f"line {index}"))
    return planted


@torch.no_grad()
def scored(rows=slice(None), **options):
    """A batch, its scores and metrics. The wrong routes, in the prompt and the last layer, move no logprob."""
    batch = replay.collate(experiences())[rows]
    scores = replay.score(model(), batch, **options)
    out = replay.policy_loss(scores.logprobs, batch.sampler_logprobs, batch.rewards, batch.mask)
    return batch, scores, scores.metrics + out.metrics


class Page(HTMLParser):
    """`figures` holds the plots of each card, by its title."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = [], "", {}
        self._title = self._open = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open = self.tags[-1]

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        tag, attributes = self._open or (None, {})
        if tag == "h3":
            self._title = data
        if attributes.get("type") == "application/json":
            self.figures.setdefault(self._title, []).append(json.loads(data))
        elif tag not in ("script", "style"):
            self.text += data

    def traces(self, title):
        return {trace["name"]: trace for trace in self.figures[title][0]["data"]}

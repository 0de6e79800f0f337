"""A sample in the wrong group, or in a group of one, gets a wrong advantage and no error."""

import json
from dataclasses import replace

import pytest
import torch

import replay
from tests.rollouts import payloads as p


def groups(experiences):
    return replay.collate(experiences).groups.tolist()


def load(tmp_path, records):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return replay.load(tmp_path / "a.jsonl")


def test_samples_drawn_one_request_at_a_time_are_grouped_by_prompt(tmp_path):
    records = [
        {"request": p.vllm_request([11, 12, last]), "response": {**p.vllm_response(), "request_id": str(number)}}
        for number, last in enumerate((1, 2, 1, 2))
    ]
    decoded = [replay.decode(record["response"], request=record["request"])[0] for record in records]
    assert groups(decoded) == groups(load(tmp_path, records)) == [0, 1, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_ids_over_other_pixels_or_embeddings_are_other_prompts(dtype):
    values = [torch.full((2, 3), value, dtype=dtype).T for value in (1, 2, 1)]
    assert groups([p.experience(multi_modal_inputs={"pixel_values": each}) for each in values]) == [0, 1, 0]
    assert groups([p.experience(prompt_embeds=each) for each in values]) == [0, 1, 0]


def test_images_that_only_the_request_holds_tell_prompts_apart(tmp_path):
    def record(url):
        content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
        return {"request": {"messages": [{"content": content}]}, "response": {"choices": [p.sglang_chat_choice()]}}

    with pytest.warns(replay.ReplayWarning, match="no pixels back.*multi_modal_inputs"):
        assert groups(load(tmp_path, map(record, ["cat.png", "dog.png", "cat.png"]))) == [0, 1, 0]


def test_episodes_of_one_prompt_stay_together_whatever_media_come_later():
    opening = replay.Experience(tokens=[1, 2], prompt_length=1, logprobs=[-1])
    reply = replay.Experience(tokens=[1, 2, 3, 4], prompt_length=3, logprobs=[-1])
    replies = [replace(reply, multi_modal_inputs={"pixel_values": [[value]]}) for value in (1.0, 2.0)]
    assert groups([replay.join([opening, each]) for each in (*replies, reply)]) == [0, 0, 0]


def test_trinity_records_keep_their_task(tmp_path):
    record = {"tokens": [1, 2], "prompt_length": 1, "logprobs": [-1]}
    assert groups(load(tmp_path, [{**record, "eid": {"batch": 1, "task": task}} for task in (1, 2, 1)])) == [0, 1, 0]


def test_no_experience_changes_once_it_is_built(tmp_path, monkeypatch):
    built, validate = [], replay.Experience.__post_init__

    def validate_and_remember(experience):
        validate(experience)
        built.append((experience, {**vars(experience), "info": dict(experience.info)}))

    monkeypatch.setattr(replay.Experience, "__post_init__", validate_and_remember)
    siblings = {"choices": [p.vllm_choice(), p.vllm_choice(index=1)]}
    trinity = {"tokens": [1, 2], "prompt_length": 1, "logprobs": [-1]}
    loaded = load(tmp_path, [{"request": p.vllm_request(), "response": siblings, "reward": 1, "note": "a"}, trinity])
    replay.save(loaded, tmp_path / "saved")
    reloaded = replay.load(tmp_path / "saved", sampling=replay.Sampling(0.5))[:]
    decoded = replay.decode([p.experience(), *loaded], logprob_kind="raw")
    assert groups(reloaded) == groups(decoded[1:]) == [0, 0, 1]
    assert (reloaded[2].sampling.temperature, decoded[3].logprob_kind) == (0.5, "raw")
    assert (loaded[2].sampling, loaded[2].logprob_kind, len(built)) == (None, None, 7)
    for experience, fields in built:
        assert vars(experience)["info"] == fields.pop("info")
        assert [name for name, value in fields.items() if vars(experience)[name] is not value] == []

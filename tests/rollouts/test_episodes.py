from dataclasses import replace

import pyarrow.parquet as pq
import pytest

import replay
from replay import Episode, Experience, ReplayError, Sampling
from tests.models import DATA


def turn(prompt, reply, **fields):
    return Experience(tokens=[*prompt, *reply], prompt_length=len(prompt), logprobs=[-1.0] * len(reply), **fields)


def trained(episode):
    return [each.tokens[each.prompt_length :][each.action_mask].tolist() for each in episode.experiences]


def test_turns_are_joined_while_a_prefix_holds_and_each_sampled_token_is_trained_once():
    turns = [
        turn([1], [10]),
        turn([1, 10, 2], [11]),
        turn([7], [12]),  # a sub-agent
        turn([1, 10, 2, 11, 3], [13]),
        turn([1, 10, 4], [14]),  # a branch from the first reply
        turn([7, 12], [15], sampling=Sampling(0.5), reward=2.0),
    ]
    episode = Episode.from_turns(turns)
    assert trained(episode) == [[10, 11, 13], [12], [14], [15]] and episode.sampled_tokens == 6
    assert {(each.episode, each.group, each.reward) for each in episode.experiences} == {(episode.id, episode.group, 2)}


def stored():
    return [Episode("a", "g", 0.5, [turn([1], [2]), turn([3], [4, 5])]), turn([1], [6], group="g", reward=1.0)]


@pytest.mark.parametrize("name", ["new.arrow", "new.parquet", DATA / "rollouts_v2.parquet"])
def test_episodes_save_and_load(tmp_path, name):
    if isinstance(name, str):
        replay.save(stored(), tmp_path / name)
    loaded = replay.load(tmp_path / name)
    found = [(each.id, each.group, each.reward, trained(each)) for each in Episode.from_experiences(loaded)]
    assert found == [("a", "g", 0.5, [[2], [4, 5]]), (None, "g", 1.0, [[6]])]
    assert replay.collate(loaded).episodes == replay.collate(stored()).episodes == [0, 0, 1]


def test_only_rows_with_an_episode_need_version_2_and_they_need_their_column(tmp_path):
    replay.save(stored(), path := tmp_path / "a.parquet")
    table = pq.read_table(path)
    assert table["replay_format_version"].to_pylist() == [2, 2, 1]
    pq.write_table(table.drop_columns("episode"), path)
    with pytest.raises(ReplayError, match="lost the column episode"):
        replay.load(path)[0]


def test_an_id_holds_within_its_group():
    assert replay.collate(turn([1], [2], episode=0, group=group) for group in "aab").episodes == [0, 0, 1]


def test_what_is_no_episode_is_refused():
    first, second = stored()[0].experiences
    for make, message in [
        (lambda: Episode("a", None, 1.0, []), "one or more experiences"),
        (lambda: Episode(None, None, 1.0, [first, second]), "needs an id"),
        (lambda: Episode([1], None, 1.0, [first]), "episode must be"),
        (lambda: Episode.from_experiences([first, replace(second, reward=0.0)]), "rewards 0.5 and 0.0"),
    ]:
        with pytest.raises(ReplayError, match=message):
            make()

"""Builds what plays a run's episodes, from the `rollout` settings."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch

from replay.agents.conversation import Chat
from replay.agents.driver import Driver, Pace
from replay.agents.environments import World
from replay.agents.player import Player, Rules, TurnPlayer
from replay.errors import warn_once
from replay.samplers import Sampler
from replay.values import located
from trainers.config.schema import Config
from trainers.data.functions import user_function
from trainers.data.prompts import Prompts


def build_player(
    config: Config,
    sampler: Sampler,
    tokenizer: Any,
    stop_tokens: Collection[int],
    columns: Collection[str],
    data: Sequence[Prompts] = (),
    device: torch.device | None = None,
) -> Player:
    """`columns` are those that every prompt has. The tools of each row of `data` are checked now."""
    rollout = config.rollout
    reading = rollout.model_dump(include={"response_template", "history"})
    chat = Chat(tokenizer, stop_tokens, template_options=config.data.template_options, **reading)
    chat.check_stop(rollout.stop)
    pace: Pace = "lockstep" if rollout.lockstep else "gathered" if config.sampler.kind == "embedded" else "alone"
    driver = Driver(sampler, pace, rollout.concurrency)
    limits = {"max_new_tokens", "max_turns", "environment_timeout", "max_result_characters", "stop"}
    rules = Rules(**rollout.model_dump(include=limits), setup=partial(_use_device, device))
    if rollout.agent:
        from replay.agents.agent import AgentPlayer  # Its server is an extra.

        agent = user_function(rollout.agent, "rollout.agent")
        return AgentPlayer(driver, chat, rules, agent, columns, str(config.model.name))
    tools = None if rollout.tools is None else [user_function(name, "rollout.tools") for name in rollout.tools]
    environment = user_function(rollout.environment, "rollout.environment") if rollout.environment else None
    world = World(tools, environment, columns)
    for prompts in data:
        _check_tools(prompts, world)
    return TurnPlayer(driver, chat, rules, world)


def _check_tools(prompts: Prompts, world: World) -> None:
    if "tools" not in prompts.columns:
        return
    if not world.has_tools:
        warn_once("The data has a `tools` column, which the model is not shown. Set rollout.tools=[] to show it.")
        return
    for origin, tools in prompts.column("tools"):
        with located(origin):
            world.schemas(tools)


def _use_device(device: torch.device | None) -> None:
    """A new thread's `.cuda()` would take GPU 0."""
    if device is not None and device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)

"""Lets a function of the user's play each episode through the endpoint, with any agent framework."""

from collections import Counter
from collections.abc import Collection
from copy import deepcopy

from replay.agents import sessions
from replay.agents.conversation import Chat, Conversation
from replay.agents.driver import Driver
from replay.agents.endpoint import Endpoint
from replay.agents.environments import Failed
from replay.agents.functions import Caller, UserFunction
from replay.agents.player import Played, Player, Prompt, Rules
from replay.agents.sessions import Session, Terms
from replay.errors import ReplayError
from replay.rollouts import Sampling

KEYWORDS = ("base_url", "api_key", "model", "prompt", "messages")
# The run's own, or an agent's constant seed or temperature of 0 would make a group's episodes equal.
_IMPOSED = ("temperature", "top_k", "top_p", "min_p", "seed")


class AgentPlayer(Player):
    """`agent` is given `KEYWORDS` and the row's `columns`, and returns the reward. `model` is the name to serve."""

    def __init__(
        self, driver: Driver, chat: Chat, rules: Rules, agent: UserFunction, columns: Collection[str], model: str
    ) -> None:
        super().__init__(driver, chat, rules, sessions.COUNTED)
        agent.check_keywords({*KEYWORDS, *columns})
        if not chat.tokenizer.chat_template:
            raise ReplayError("An agent sends chat messages, but the model has no chat template.")
        self.rewarder = self._agent = agent
        self._model, self._endpoint = model, Endpoint(driver.loop)

    def close(self) -> None:
        super().close()
        self._endpoint.close()

    async def _episode(
        self, prompt: Prompt, conversation: Conversation, sampling: Sampling, caller: Caller, counts: Counter[str]
    ) -> Played | None:
        terms = Terms(self._model, sampling, _IMPOSED, self._rules.max_new_tokens, self._rules.stop)
        key = self._endpoint.open(session := Session(self._driver, conversation, terms, counts))
        own = {"base_url": f"{self._endpoint.url}/v1", "api_key": key, "model": self._model}
        # A group's episodes share the row, and an agent appends to its messages.
        row = deepcopy({**prompt.columns, "prompt": prompt.content}) | {"messages": deepcopy(prompt.messages)}
        try:
            reward = await caller(self._agent.given(row | own))
        finally:
            self._endpoint.end(key)
        if session.failure is not None:
            raise session.failure
        if isinstance(reward, Exception):
            raise Failed(self._agent, reward)
        if not conversation.turns:
            raise Failed(self._agent, RuntimeError("it got no reply from base_url with its api_key"))
        episode = conversation.episode(origin=prompt.origin)
        return Played(episode, conversation.opening, conversation.completion, prompt.columns, own_reward=reward)

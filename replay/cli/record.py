"""`replay record`."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from replay.cli.terminal import printable
from replay.errors import ReplayError

if TYPE_CHECKING:
    from replay.samplers import Sampler, SamplerConfig

# The engines record a support only with top-k on, and top-p alone can keep most of a vocabulary.
_DEFAULT_TOP_K = 50


def record(
    model: Annotated[str, typer.Option(metavar="NAME_OR_PATH", help="Hub name, checkpoint or LoRA adapter folder.")],
    output: Annotated[Path, typer.Option(metavar="FOLDER", help="Gets a file for each episode. May hold others.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8300,
    host: Annotated[str, typer.Option(help="Beyond loopback, $REPLAY_ADMIN_KEY must be set.")] = "127.0.0.1",
    precision: Annotated[
        Literal["fp32", "bf16", "int8", "int4"] | None, typer.Option(help="Of the embedded sampler. [default: bf16]")
    ] = None,
    url: Annotated[str | None, typer.Option(metavar="SERVER", help="Sample from this vLLM or SGLang server.")] = None,
    routes: Annotated[bool, typer.Option(help="Record routes. Errors call this sampler.routes.")] = True,
    support: Annotated[bool, typer.Option(help="Record supports. Errors call this sampler.support.")] = True,
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the hub.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Replaces the agent's. Unset: the agent's, or 1.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Likewise; 0 keeps all. Unset: the agent's, or 50.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Likewise. Unset: the agent's, or 1.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Likewise. Unset: the agent's, or 0.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Longest reply.")] = 4096,
    history: Annotated[
        Literal["append", "render"], typer.Option(help="Keep earlier turns as sampled, or render them again.")
    ] = "append",
    response_template: Annotated[
        str | None, typer.Option(help="How tool calls are read: granite, qwen, qwen_xml or a JSON file.")
    ] = None,
    template_options: Annotated[str, typer.Option(metavar="JSON", help="Keywords for the chat template.")] = "{}",
    episode_timeout: Annotated[float, typer.Option(min=1, help="Drop an episode after so many idle seconds.")] = 3600,
) -> None:
    """Serve OpenAI's chat API, and record agents' episodes with their ids, logprobs, routes and supports.

    POST /episodes gives an episode's API key. POST /episodes/end, with that key and {"reward": ...}, saves it.
    """
    if url and precision:
        raise ReplayError("--precision is the embedded sampler's. A server has its own: leave out one of the two.")
    options, config = _json_object(template_options), _sampler_config(url, precision or "bf16", routes, support)

    from replay.agents.conversation import Chat
    from replay.agents.driver import Driver
    from replay.agents.recording import ADMIN_KEY_VARIABLE, Recording, check_place
    from replay.agents.sessions import Terms
    from replay.models.loading import load_tokenizer
    from replay.rollouts import Sampling

    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {name: value for name, value in given.items() if value is not None}
    settings: dict[str, Any] = {"top_k": _DEFAULT_TOP_K, **given}
    terms = Terms(model, Sampling(**settings), given.keys(), max_new_tokens)
    output, admin_key = output.expanduser(), os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    check_place(output, host, admin_key)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = load_tokenizer(model, **source)
    if tokenizer is None or not tokenizer.chat_template:
        raise ReplayError(f"--model {model} has no chat template, and agents send chat messages.")
    sampler, stop_tokens = _open_sampler(model, source, tokenizer, config)
    with sampler:
        reading: dict[str, Any] = {"template_options": options, "response_template": response_template}
        chat, driver = (
            Chat(tokenizer, stop_tokens, history=history, **reading),
            Driver(sampler, "alone" if url else "gathered"),
        )
        place: dict[str, Any] = {"host": host, "port": port, "admin_key": admin_key}
        recording = Recording(driver, chat, terms, output, **place, timeout=episode_timeout, say=_say)
        with suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            _say(f"Recording {model} into {output}, at {recording.url}")
            recording.serve()
    _say(f"Saved {recording.counts['saved']} episodes, and dropped {recording.counts['dropped']} unfinished ones")


def _sampler_config(url: str | None, precision: str, routes: bool, support: bool) -> "SamplerConfig":
    from pydantic import ValidationError

    from replay.samplers import SamplerConfig

    settings = {"routes": routes, "support": support, "embedded": {"precision": precision}, "server": {"url": url}}
    try:
        return SamplerConfig.model_validate(settings)
    except ValidationError:
        raise ReplayError("Write --url as http://HOST:PORT. A key for it goes in $SAMPLER_API_KEY.") from None


def _open_sampler(
    name: str, source: dict[str, Any], tokenizer: Any, config: "SamplerConfig"
) -> tuple["Sampler", list[int]]:
    import torch

    from replay.models.loading import load_architecture, load_model, stop_tokens_of
    from replay.samplers import build_sampler
    from replay.samplers.server import attach

    if config.server.url:
        model = load_architecture(name, **source)
        stop_tokens = stop_tokens_of(model.generation_config, tokenizer)
        return attach(config, model, stop_tokens), stop_tokens
    dtype = torch.float32 if config.embedded.precision == "fp32" else torch.bfloat16
    model = load_model(name, dtype=dtype, device_map="cuda" if torch.cuda.is_available() else None, **source)
    stop_tokens = stop_tokens_of(model.generation_config, tokenizer)
    sampler = build_sampler(config, model, stop_token_ids=stop_tokens, tokenizer=tokenizer)
    sampler.push(model, 0)
    return sampler, stop_tokens


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise ReplayError("""--template-options takes a JSON object, such as '{"enable_thinking": false}'.""")


def _say(text: str) -> None:
    with suppress(OSError):  # A closed pipe must not cost an episode its answer.
        print(printable(text), flush=True)

"""The options that every command which reads rollouts shares."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from replay.errors import ReplayError

if TYPE_CHECKING:
    from replay.rollouts import Sampling

Temperature = Annotated[float | None, typer.Option(help="Sampling temperature, where no request states it.")]
TopK = Annotated[int | None, typer.Option(help="Top-k, where no request states it.")]
TopP = Annotated[float | None, typer.Option(help="Top-p, where no request states it.")]
MinP = Annotated[float | None, typer.Option(help="Min-p, where no request states it.")]
Kind = Annotated[
    Literal["raw", "tempered", "processed"] | None,
    typer.Option(help="What the logprobs are, where nothing else settles it. vLLM's default is raw."),
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out and count records that cannot be decoded.")]
MaxRecordBytes = Annotated[int, typer.Option(min=1, help="Refuse a file with a larger record, once decompressed.")]


def sampling_from(
    temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None
) -> "Sampling | None":
    from replay.rollouts import Sampling

    given: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {name: value for name, value in given.items() if value is not None}
    if temperature is None and given:
        raise ReplayError("--top-k, --top-p and --min-p need --temperature as well.")
    return None if temperature is None else Sampling(temperature, **given)


def config_from(model: str | None) -> Any:
    """Read the config of a hub name, a checkpoint folder or a config.json as a dict, which runs no model's code."""
    if model is None:
        return None
    from transformers import PreTrainedConfig

    try:
        config, _ = PreTrainedConfig.get_config_dict(model)
    except (OSError, ValueError) as error:
        raise ReplayError(f"Cannot read the config of --model {model}: {error}") from None
    if not config:
        raise ReplayError(f"--model {model} has no config.json.")
    return config

"""`replay doctor`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from replay.cli import options
from replay.cli.terminal import printable
from replay.errors import ReplayError
from replay.io import MAX_RECORD_BYTES

FINDINGS = 1


def doctor(
    rollouts: Annotated[
        list[Path] | None, typer.Argument(metavar="ROLLOUTS...", help="Files, folders or globs. Optional with --url.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_PATH", help="Hub name, checkpoint or LoRA adapter. Without it, the data alone."),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(metavar="http://HOST:PORT", help="Sample from this vLLM or SGLang, on the rollouts' prompts."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the hub.")] = None,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], typer.Option(help="The trainer's. auto: the checkpoint's.")
    ] = "auto",
    device: Annotated[str, typer.Option(help="cpu, cuda:0 and so on. auto: all the GPUs, or else the CPU.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Sample down to this many. [default: 65536; 4096 for a real model on a CPU]"),
    ] = None,
    routes: Annotated[bool, typer.Option(help="Use the recorded routes.")] = True,
    gradient: Annotated[
        bool, typer.Option("--gradient", help="Also measure what the mismatch does to the gradient.")
    ] = False,
    recipe: Annotated[
        str | None,
        typer.Option(help="Your loss, for --gradient: a preset, or '{preset: dapo, weight: truncate}'. Default: ppo."),
    ] = None,
    parameters: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="The names that --gradient differentiates. Default: the last 4 layers."),
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    logprob_kind: options.Kind = None,
    skip_bad: options.SkipBad = False,
    max_record_bytes: options.MaxRecordBytes = MAX_RECORD_BYTES,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")] = None,
) -> None:
    """Say why sampler and trainer disagree.

    Exit status: 0 with no finding, 1 with findings, 2 for bad input.
    """
    from replay import diagnostics
    from replay.models.loading import load_config
    from replay.precision import avoid_cudnn_attention
    from replay.rollouts.files.loading import Reader
    from replay.values import located

    if html is not None and html.is_dir():
        raise ReplayError(f"--html takes the name of a file, and {html} is a folder.")
    if model is None and (revision or trust_remote_code or (dtype, device) != ("auto", "auto")):
        raise ReplayError("--revision, --dtype, --device and --trust-remote-code describe a model. Pass --model too.")
    if not rollouts and url is None:
        raise ReplayError("Give ROLLOUTS to examine, or --url to sample from a server.")
    if url is not None and (model is None or gradient):
        raise ReplayError("--url compares a server with --model. Pass that, and leave --gradient for rollouts.")
    if not gradient and (recipe, parameters) != (None, None):
        raise ReplayError("--recipe and --parameters say which gradient to measure. Pass --gradient too.")
    with located("--recipe"):
        study: dict[str, Any] = {"gradient": gradient, "recipe": recipe and _recipe(recipe), "parameters": parameters}
    sampling = options.sampling_from(temperature, top_k, top_p, min_p)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    avoid_cudnn_attention()
    # Whatever a library or a model's own code prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), _status() as progress:
        progress("Reading the rollouts")
        with located("--model"):
            config = None if model is None else load_config(model, **source)
        reading = (config, sampling, logprob_kind, (), skip_bad, max_record_bytes)
        experiences = Reader(rollouts, *reading, uneven_routes=True).load() if rollouts else ()
        loaded = {"model": None} if model is None else _load(model, dtype, device, source, progress)
        given = {**loaded, "rollouts": experiences, "max_tokens": max_tokens, "routes": routes, "progress": progress}
        if url is None:
            diagnosis = diagnostics.doctor(**given, **study, stop_early=max_tokens is None)
        else:
            from replay.diagnostics.probe import probe_server

            diagnosis = probe_server(**given, url=url, sampling=sampling)
    print(json.dumps(diagnosis.to_dict(), indent=2) if as_json else diagnosis)
    if html is not None:
        from replay.diagnostics.report import write_doctor_report

        print(printable(f"Wrote {write_doctor_report(diagnosis, html)}"), file=sys.stderr)
    raise typer.Exit(FINDINGS if diagnosis.findings else 0)


def _recipe(text: str) -> Any:
    """A preset's name, or YAML with the arguments of `replay.losses.preset`."""
    import yaml

    from replay.losses import preset

    try:
        given = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ReplayError(f"It is neither a preset's name nor YAML: {error}") from None
    if not isinstance(given, dict):
        return preset(text)
    return preset(given.pop("preset", "ppo"), **{str(key): value for key, value in given.items()})


def _load(
    name: str, dtype: Any, device: str, source: dict[str, Any], progress: Callable[[str], None]
) -> dict[str, Any]:
    """The arguments of `replay.doctor` that depend on the model."""
    import torch

    from replay.models.loading import load_model, load_tokenizer
    from replay.values import located

    progress("Loading the model")
    device_map = None if device == "auto" and not torch.cuda.is_available() else device
    with located("--model"):
        loaded = {
            "model": load_model(name, dtype=dtype, multimodal=True, device_map=device_map, **source),
            "fp32": True,
        }
    with suppress(ReplayError):  # it only makes the worst tokens readable
        loaded["tokenizer"] = load_tokenizer(name, **source)
    return loaded


@contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    """Show what is running in one line, if standard error is a terminal."""
    from rich.console import Console
    from transformers.utils import logging

    console = Console(stderr=True)
    if not console.is_terminal:
        logging.disable_progress_bar()
    with console.status("") as status:
        yield status.update

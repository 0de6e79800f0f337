"""`replay doctor`."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from replay.cli import options
from replay.cli.terminal import printable
from replay.errors import ReplayError, warn_once

if TYPE_CHECKING:
    from replay.rollouts import Experience
    from replay.rollouts.files.loading import Reader

FINDINGS = 1


def doctor(
    rollouts: Annotated[list[Path], typer.Argument(metavar="ROLLOUTS...", help="Files, folders or globs.")],
    model: Annotated[str, typer.Option(metavar="NAME_OR_PATH", help="Hub name, checkpoint or LoRA adapter folder.")],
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
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    logprob_kind: options.Kind = None,
    skip_bad: options.SkipBad = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")] = None,
) -> None:
    """Say why sampler and trainer disagree.

    Exit status: 0 with no finding, 1 with findings, 2 for bad input.
    """
    from replay import diagnostics
    from replay.rollouts.files.loading import Reader

    if html is not None and html.is_dir():
        raise ReplayError(f"--html takes the name of a file, and {html} is a folder.")
    sampling = options.sampling_from(temperature, top_k, top_p, min_p)
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    # Whatever a library or a model's own code prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), _status() as progress:
        progress("Reading the rollouts")
        base = _base_model(model, source)
        config = _config(base, source if base == model else source | {"revision": None})
        experiences = _read(Reader(rollouts, config, sampling, logprob_kind, (), skip_bad, uneven_routes=True))
        progress("Loading the model")
        diagnosis = diagnostics.doctor(
            _model(model, config, source, dtype, device),
            experiences,
            tokenizer=_tokenizer(model, source) or (_tokenizer(base, {}) if base != model else None),
            max_tokens=max_tokens,
            routes=routes,
            fp32=True,
            progress=progress,
        )
    print(json.dumps(diagnosis.to_dict(), indent=2) if as_json else diagnosis)
    if html is not None:
        from replay.diagnostics.report import write_doctor_report

        print(printable(f"Wrote {write_doctor_report(diagnosis, html)}"), file=sys.stderr)
    raise typer.Exit(FINDINGS if diagnosis.findings else 0)


@contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    """One line on a terminal that says what is running. Nothing in a log."""
    from rich.console import Console
    from transformers.utils import logging

    console = Console(stderr=True)
    if not console.is_terminal:
        logging.disable_progress_bar()
    with console.status("") as status:
        yield status.update


def _read(reader: "Reader") -> "Sequence[Experience]":
    """Saved files stay memory-mapped, so only the samples that get examined are read."""
    from replay.rollouts.files.loading import Rollouts

    parts = [part if isinstance(part, Sequence) else list(part) for part in reader.files()]
    if reader.skipped:
        warn_once(f"Skipped {len(reader.skipped):,} bad record(s). The first: {reader.skipped[0]}")
    return Rollouts(parts, tuple(reader.skipped))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    # transformers, the hub and safetensors share no error type, and status 1 must only ever mean findings.
    try:
        yield
    except Exception as error:
        raise ReplayError(f"Cannot load --model {name}: {error}") from error


def _base_model(name: str, source: dict[str, Any]) -> str:
    """The model that an adapter was trained on, or `name` itself."""
    from transformers.utils import find_adapter_config_file

    with _loading(name):
        adapter = find_adapter_config_file(name, revision=source["revision"])
        return name if adapter is None else json.loads(Path(adapter).read_text())["base_model_name_or_path"]


def _config(name: str, source: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    with _loading(name):
        return AutoConfig.from_pretrained(name, **source)


def _model(name: str, config: Any, source: dict[str, Any], dtype: str, device: str) -> Any:
    import torch
    import transformers

    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    device_map = None if device == "auto" and not torch.cuda.is_available() else device
    with _loading(name):
        return auto.from_pretrained(name, dtype=dtype, device_map=device_map, **source)


def _tokenizer(name: str, source: dict[str, Any]) -> Any:
    """None for a checkpoint without one: it only makes the worst tokens readable."""
    from transformers import AutoTokenizer

    try:
        with _loading(name):
            tokenizer = AutoTokenizer.from_pretrained(name, **source)
    except ReplayError:
        return None
    # Without its files, a tokenizer class still loads, and knows nothing but its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None

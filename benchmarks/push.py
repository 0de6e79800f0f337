"""How long a push takes by each transport, on a server that you have started.

    python -m benchmarks.push MODEL --write moe      makes a random Qwen3 of 0.3 GB in the folder MODEL, to serve
    python -m benchmarks.push MODEL --kind sglang [--url URL]

The adapter goes first, since it needs the server's own weights.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.timing import MEGABYTE, Row, describe_machine, side_by_side, table
from replay import ReplayError
from replay.samplers import SamplerConfig, build_sampler
from trainers.quickstart.task import build_tokenizer

SHAPE = {"vocab_size": 8192, "hidden_size": 512, "num_hidden_layers": 8, "max_position_embeddings": 256}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
KINDS = {
    "moe": {"model_type": "qwen3_moe", "num_experts": 48, "moe_intermediate_size": 256},
    "dense": {"model_type": "qwen3", "intermediate_size": 12288},
}
TARGETS = {"broadcast": 3.0}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--write", choices=KINDS)
    parser.add_argument("--kind", choices=("vllm", "sglang"), default="sglang")
    parser.add_argument("--url")
    parser.add_argument("--weights-dir", type=Path, help="for the disk; default: a temporary folder")
    parser.add_argument("--bucket-megabytes", type=float, default=32.0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.write:
        config = AutoConfig.for_model(**SHAPE, **KINDS[options.write])
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(options.model)
        build_tokenizer().save_pretrained(options.model)
        return
    server = {key: vars(options)[key] for key in ("url", "weights_dir", "bucket_megabytes")}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    found = {"adapter": measure(options.kind, {**server, "transport": "adapter"}, adapted)}
    model = adapted.unload()
    for transport in ("sparse", "broadcast", "disk"):
        found[transport] = measure(options.kind, {**server, "transport": transport}, model)
    disk, rows = found.pop("disk"), []
    assert not isinstance(disk, str), disk
    for transport, result in found.items():
        work, baseline = f"{options.kind}, {transport}", f"disk, {disk[1] / MEGABYTE:.0f} MB"
        if isinstance(result, str):
            rows.append(Row.skipped(work, baseline, "", result))
        else:
            work += f", {result[1] / MEGABYTE:.0f} MB"
            rows.append(Row.speedup(work, baseline, result[0], disk[0], TARGETS.get(transport)))
    print(describe_machine(options.device), table(rows), sep="\n\n")


def measure(kind: str, server: dict[str, object], policy: torch.nn.Module) -> tuple[float, float] | str:
    """The median seconds and the bytes of a push, or why the server does not allow it."""
    config = SamplerConfig(kind=kind, routes=False, server={**server, "verify": False})
    with tempfile.TemporaryDirectory() as folder:
        try:
            sampler = build_sampler(config, policy, stop_token_ids=[], output_dir=folder)
        except ReplayError as error:
            return str(error)
        with sampler:
            versions = iter(range(99))
            push = {"push": lambda: sampler.push(policy, next(versions))}
            seconds = side_by_side(push, next(policy.parameters()).device, rounds=3)["push"]
            return seconds, sampler.push_metrics()["sampler/pushed_bytes"]


if __name__ == "__main__":
    main()

"""The large recipes: their scripts start a server and the ranks, and their shards are what `--dry-run` says."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.commands.launch import launch_command_parser
from rich.filesize import decimal
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from benchmarks.models import QWEN
from replay.models.sharding import sharded_loading
from tests.distributed import needs_expert_groups
from trainers import load_config
from trainers.cli import main
from trainers.config.layout import layout_of
from trainers.loading import build_skeleton, with_new_adapters

ROOT = Path(__file__).parents[2]
LARGER = {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_attention_heads": 64}
MODELS = {
    "Qwen/Qwen3-30B-A3B": (QWEN | {"num_hidden_layers": 48}, 30_532_122_624),
    "Qwen/Qwen3-235B-A22B": (QWEN | LARGER, 235_093_634_560),
}
# A recipe, which of the commands in its header, and how many GPUs that trains on.
COMMANDS = [("qwen3_30b_lora", 0, 4), ("qwen3_30b_full", 0, 8), ("qwen3_235b", 0, 128), ("qwen3_235b", 1, 16)]
STAND_INS = {
    "scontrol": 'seq -f "127.0.0.%g" "$3"',
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
        for ((rank = 1; rank < tasks; rank++)); do SLURM_PROCID=$rank "$@"; done
        SLURM_PROCID=0 exec "$@"
    """,
    "accelerate": 'printf "%s\\n" "${@:2}" > "$SEEN/launch-${SLURM_PROCID:-0}"',
    "vllm": """
        printf "%s\\n" "$@" "$VLLM_SERVER_DEV_MODE" > "$SEEN/vllm-$4"; touch "$SEEN/health"
        exec python -m http.server --bind "$4" --directory "$SEEN" "$VLLM_SERVER_PORT"
    """,
}
needs_a_shell = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("curl"), reason="needs bash 4 and curl")


def command_of(recipe, number):
    """The variables that it sets, the script and its arguments."""
    pattern = r"#   (?:SERVERS=(\d+) )?(?:sbatch --nodes (\d+) )?(\S+) (.*)"
    servers, hosts, script, arguments = re.findall(pattern, (ROOT / f"configs/{recipe}.yaml").read_text())[number]
    return {"SERVERS": servers, "SLURM_JOB_NODELIST": hosts}, script, arguments.split()


@contextmanager
def fake_ranks(count):
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@needs_expert_groups
@pytest.mark.parametrize(
    ("recipe", "number", "gpus"), [COMMANDS[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in COMMANDS[1:])]
)
def test_a_recipe_fits_and_its_shards_are_as_estimated(recipe, number, gpus, tmp_path, capsys):
    file, *settings = command_of(recipe, number)[2]
    config = load_config(ROOT / file, settings)
    shape, parameters = MODELS[config.model.name]
    (model_config := AutoConfig.for_model(**shape)).save_pretrained(tmp_path)
    model = build_skeleton(model_config, config.model, torch.bfloat16 if config.model.lora.rank else torch.float32)
    assert model.num_parameters() == parameters
    with fake_ranks(gpus):
        with sharded_loading(layout_of(config, gpus).experts, torch.bfloat16, torch.device("cpu")) as layout:
            layout, _, meshes = model.prepare_distribute_model(layout)
            model = model.maybe_distribute_model(model, layout, meshes)
        with torch.device("meta"):
            model = with_new_adapters(model, config.model) if config.model.lora.rank else model
        shards = {each: each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()}
    trained = sum(shard.nbytes for each, shard in shards.items() if each.requires_grad)
    expected = {"Weights": sum(each.nbytes for each in shards.values()), "Gradients": trained, "Optimiser": 2 * trained}

    assert main(["--config", str(ROOT / file), *settings, f"model.name={tmp_path}", "--dry-run", f"--gpus={gpus}"]) == 0
    report = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {f"{part} {decimal(size)}" for part, size in expected.items()} <= set(report)
    assert report[-1] == "This layout fits."


@pytest.fixture
def start(tmp_path):
    """Runs a script among stand-ins for Slurm, vLLM and the launcher, which leave their arguments in `tmp_path`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(variables, script, arguments, **stand_ins):
        (programs := tmp_path / "bin").mkdir()
        for name, text in (STAND_INS | {"python": f'exec {json.dumps(sys.executable)} "$@"'} | stand_ins).items():
            (programs / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (programs / name).chmod(0o755)
        environment = os.environ | variables | {"PATH": f"{programs}:{os.environ['PATH']}", "SEEN": str(tmp_path)}
        environment |= {"SLURM_JOB_ID": "7", "VLLM": "vllm", "VLLM_SERVER_PORT": str(port)}
        return subprocess.run(
            [script, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=90
        )

    run.port = port
    return run


@needs_a_shell
@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "number", "gpus"), COMMANDS)
def test_a_recipes_command_starts_its_server_and_its_ranks(recipe, number, gpus, start, tmp_path):
    variables, script, arguments = command_of(recipe, number)
    done = start(variables, script, [*arguments, "data.system_prompt=two  words"])
    assert done.returncode == 0, done.stderr
    launches = [launch_command_parser().parse_args(file.read_text().splitlines()) for file in tmp_path.glob("launch-*")]
    assert sorted(each.machine_rank or 0 for each in launches) == list(range(-(-gpus // 8)))
    assert {(each.num_processes, each.num_machines or 1) for each in launches} == {(gpus, len(launches))}
    _, file, *settings = launches[0].training_script_args
    config = load_config(ROOT / file, settings)
    assert config.data.system_prompt == "two  words"
    servers = {file.name.removeprefix("vllm-"): file.read_text().splitlines() for file in tmp_path.glob("vllm-*")}
    assert len(servers) == int(variables["SERVERS"] or 1) and launches[0].main_process_ip not in servers
    assert config.sampler.server.url == ",".join(f"http://{host}:{start.port}" for host in sorted(servers))
    for host, served in servers.items():
        assert served[:2] == ["serve", config.model.name] and served[-1] == "1"
        assert ("--enable-lora" in served) == bool(config.model.lora.rank)
        with pytest.raises(ConnectionRefusedError):  # It has ended with the run.
            socket.create_connection((host, start.port))


@needs_a_shell
@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "setting", "stand_ins", "message"),
    [
        (2, "stpes=1", {}, "Did you mean steps"),
        (1, "steps=1", {}, "less than sbatch's --nodes"),
        (2, "steps=1", {"vllm": "exit 1"}, "ended before it was ready"),
        (2, "steps=1", {"curl": "true"}, "already answers"),
    ],
)
def test_a_script_starts_no_ranks_without_a_server_of_its_own(hosts, setting, stand_ins, message, start, tmp_path):
    variables, script, arguments = command_of("qwen3_30b_full", 0)
    done = start(variables | {"SLURM_JOB_NODELIST": str(hosts)}, script, [*arguments, setting], **stand_ins)
    assert done.returncode and message in done.stderr
    assert not list(tmp_path.glob("launch-*"))

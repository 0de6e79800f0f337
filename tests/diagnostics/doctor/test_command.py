import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import replay
from replay.cli import main
from tests.diagnostics.doctor.planting import changed, rollouts
from tests.models import tiny_model
from tests.samplers.servers import FakeSglang

HOSTILE = "\x1b[2J[bold]<script>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("doctor"), tiny_model()
    model.save_pretrained(folder / "model")
    vocabulary = {f"{HOSTILE}{token}": token for token in range(128)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, f"{HOSTILE}0")))
    tokenizer.save_pretrained(folder / "model")
    healthy = rollouts(model, replay.Sampling(0.8, top_k=8), masks=True, size=(4, 8, 12))
    replay.save(healthy, folder / "healthy.arrow")
    replay.save(changed(healthy, sampling=replay.Sampling(1.0, top_k=8)), folder / "hot.arrow")
    (folder / "broken.jsonl").write_text('{"response": \n')
    return folder


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_findings_exit_with_1_and_json_is_alone_on_standard_output(folder, capsys):
    page = folder / "doctor.html"
    status, out, _ = run(capsys, folder / "hot.arrow", "--model", folder / "model", "--json", "--html", page)
    result = json.loads(out, parse_constant=pytest.fail)
    (finding,) = result["findings"]
    assert (status, result["verdict"], finding["cause"]) == (1, "findings", "temperature")
    assert "temperature 0.80" in finding["evidence"] and "Sampling(temperature=0.8)" in finding["fix"]
    assert HOSTILE in result["worst_tokens"][0]["text"]
    assert "temperature 0.80" in page.read_text() and "[bold]<script>" not in page.read_text()


def test_healthy_data_exits_with_0_and_model_text_stays_text(folder, capsys):
    status, out, _ = run(capsys, folder / "healthy.arrow", "--model", folder / "model", "--dtype", "bfloat16")
    assert status == 0 and "Healthy" in out
    assert all(f"\n  {remedy} " in out for remedy in ("nothing", "support", "routes", "both", "fp32"))
    assert "\x1b" not in out and r"\x1b[2J[bold]<script>" in out


def test_the_gradient_is_measured_for_a_recipe_in_yaml(folder, capsys):
    given = folder / "healthy.arrow", "--model", folder / "model", "--html", folder / "gradient.html"
    status, out, _ = run(capsys, *given, "--gradient", "--recipe", "{preset: ppo, weight: truncate}", "--json")
    assert (status, json.loads(out)["gradient"]["recipe"]) == (0, "tis")
    assert "replay.routes=true" in (folder / "gradient.html").read_text()


def test_a_server_is_probed_without_rollouts(folder, capsys):
    with FakeSglang(tiny_model(), quantization="fp8") as server:
        given = "--url", server.url, "--model", folder / "model", "--html", folder / "server.html"
        status, out, _ = run(capsys, *given, "--max-tokens", 40)
    assert status == 1 and "The server reports quantisation fp8" in out
    assert "The server reports quantisation fp8" in (folder / "server.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give ROLLOUTS to examine, or --url"),
        (["--url", "http://127.0.0.1:1"], "--url compares a server with --model"),
        (["a.jsonl", "--recipe", "dapo"], "Pass --gradient too"),
        (["a.jsonl", "--gradient", "--recipe", "{preset: dapo"], "neither a preset's name nor YAML"),
        (["a.jsonl", "--gradient", "--recipe", "dapoo"], "--recipe"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(capsys, arguments, message):
    status, _, err = run(capsys, *arguments)
    assert status == 2 and message in err


def test_an_adapter_folder_is_loaded_onto_its_base(folder, capsys):
    model = tiny_model()
    model.name_or_path = str(folder / "model")
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    get_peft_model(model, adapter).save_pretrained(folder / "adapter")
    status, out, _ = run(capsys, folder / "healthy.arrow", "--model", folder / "adapter", "--json")
    assert (status, [finding["cause"] for finding in json.loads(out)["findings"]]) == (1, ["weights_differ"])


def test_a_record_past_the_limit_is_refused(folder, capsys):
    (folder / "long.jsonl").write_text(json.dumps({"response": "x" * 200}) + "\n")
    status, _, err = run(capsys, folder / "long.jsonl", "--model", folder / "model", "--max-record-bytes", 100)
    assert (status, "more than 100 bytes" in err, "--max-record-bytes" in err) == (2, True, True)


def test_attention_is_chosen_as_in_the_trainer(folder, capsys):
    torch.backends.cuda.enable_cudnn_sdp(True)
    run(capsys, folder / "absent.jsonl", "--model", folder / "model")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ("broken.jsonl", "model", "broken.jsonl"),
        ("absent.jsonl", "model", "absent.jsonl"),
        ("hot.arrow", "", "--model"),
    ],
)
def test_bad_input_exits_with_2(folder, capsys, file, model, message):
    status, out, err = run(capsys, folder / file, "--model", folder / model, "--json")
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err

"""A value reaches the model and the rewards as it was typed."""

import gzip
import json

import datasets
import pytest

from replay import ReplayError
from tests.trainers.runs import ascii_tokenizer, write_lines
from tests.trainers.test_episodes import open_prompts
from trainers.data.functions import user_function


def rows_of(path, **settings):
    prompts = open_prompts(path, **settings)
    return [(prompts[n].content, *prompts[n].columns.values()) for n in range(len(prompts))]


CLEAN = 'prompt,answer\n"Capital, of France?",Paris\nAgent?,007\n'
SAVED = {
    "clean.csv": CLEAN,
    "CAPITALS.CSV": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "trailing.csv": 'prompt,answer\n"Capital, of France?",Paris,\nAgent?,007,,\n',
    "semicolons.csv": "prompt;answer\nCapital, of France?;Paris\nAgent?;007\n",
    "commas_in_header.csv": "prompt;answer (a, b, c)\nCapital, of France?;Paris\nAgent?;007\n",
    "tabs.csv": "prompt\tanswer\nCapital, of France?\tParis\nAgent?\t007\n",
    "tabs.tsv": "prompt\tanswer\nCapital, of France?\tParis\nAgent?\t007\n",
    "blank_rows.csv": ",\n\n" + CLEAN.replace("Agent", ",\n\nAgent") + ",\n",
    "spaces.csv": 'prompt, answer\n"Capital, of France?", Paris\nAgent?, 007\n',
    "title.csv": "My prompts; second draft\n\n" + CLEAN,
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "header_case.csv": CLEAN.replace("prompt,answer", '"Prompt","Answer"'),
    "index.csv": ',prompt,answer\n0,"Capital, of France?",Paris\n1,Agent?,007\n',
    "CAPITALS.JSONL": '{"prompt": "Capital, of France?", "answer": "Paris"}\n\n{"prompt": "Agent?", "answer": "007"}',
    "array.json": '[\n{"prompt": "Capital, of France?", "answer": "Paris"},\n{"prompt": "Agent?", "answer": "007"}\n]',
    "columns.json": '{"prompt": ["Capital, of France?", "Agent?"], "answer": ["Paris", "007"]}',
    "packed.csv.gz": CLEAN,
    "folder/train.csv": CLEAN,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    (tmp_path / "folder").mkdir()
    data = SAVED[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert rows_of(tmp_path / name.split("/")[0]) == [("Capital, of France?", "Paris"), ("Agent?", "007")]


@pytest.mark.parametrize(("name", "like"), [("p.txt", "tabs.tsv"), ("p.csv", "clean.csv"), ("p.json", "array.json")])
def test_unicode_text_from_a_spreadsheet_or_powershell_is_read(tmp_path, name, like):
    (tmp_path / name).write_text(SAVED[like].replace("Paris", "Paríž"), encoding="utf-16", newline="\r\n")
    assert rows_of(tmp_path / name) == [("Capital, of France?", "Paríž"), ("Agent?", "007")]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_no_value_is_retyped(tmp_path, suffix):
    values = [*map(str, range(10_001)), "1/2", "007", "0.50", "NA", "None", "null", "1e3", "true", " a ", "2024-01-02"]
    text = "prompt,answer\n" + "".join(f"{value},{value}\n" for value in values)
    lines = "".join(json.dumps({"prompt": value, "answer": value}) + "\n" for value in values)
    (tmp_path / f"p.{suffix}").write_text(text if suffix == "csv" else lines)
    prompts = open_prompts(tmp_path / f"p.{suffix}")
    for index in (0, *range(10_001, len(values))):
        assert (prompts[index].content, prompts[index].columns) == (values[index], {"answer": values[index]})


def test_json_keeps_each_rows_own_types_and_keys_however_late_they_come(tmp_path):
    late = {"prompt": "b", "answer": 2**70, "day": "2024-01-02", "info": {"kept": None}}
    path = write_lines(tmp_path / "p.jsonl", [*[{"prompt": "a" * 2**20, "answer": 0.5}] * 13, late])
    prompts = open_prompts(path)
    assert {"prompt": "b", **prompts[13].columns} == late and prompts.columns == ["answer", "day", "info"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"prompt,answer\nHello, world,4\n", "line 2: it has more values than the header's 2"),
        (b'prompt,answer\na;b\n"open,4\n', "line 3: unexpected end"),
        (b"prompt,answer,answer\na,1,2\n", "names 'answer' twice"),
        ("prompt\ncaf\u00e9\n".encode("cp1252"), "Save it as UTF-8"),
        (b"question,answer\na,1\n", "data.prompt_column to one of: question, answer"),
        (b"question,answer\na,1\nb,prompt\nc,3\n", "line 3, inside a table.* one of: question, answer"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "p.csv").write_bytes(content)
    with pytest.raises(ReplayError, match=message):
        open_prompts(tmp_path / "p.csv")


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(b"prompt\n" + b"a" * 5000))
    assert len(open_prompts(tmp_path / "p.csv.gz", max_record_bytes=5000)) == 1
    with pytest.raises(ReplayError, match=r"line 2 takes more than 4,999 bytes.*data\.max_record_bytes"):
        open_prompts(tmp_path / "p.csv.gz", max_record_bytes=4999)


def test_parquet_adds_no_nulls(tmp_path):
    def chat(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return [{"role": "user", "content": "?"}, call, {"role": "tool", "content": "!"}]

    rows = [{"prompt": chat(each), "info": each} for each in ({"city": "Oslo"}, {"ticker": "X"})]
    datasets.Dataset.from_list(rows).to_parquet(str(tmp_path / "p.parquet"))
    tokenizer = ascii_tokenizer()
    tokenizer.chat_template = "{{ messages | tojson }}"
    prompts = open_prompts(tmp_path / "p.parquet", tokenizer)
    assert [{"prompt": prompts[n].content, **prompts[n].columns} for n in range(2)] == rows
    assert prompts[0].columns["info"]["ticker"] is None


def echo(answer):
    return answer


def test_a_column_in_capitals_serves_a_parameter_without():
    function = user_function(f"{__name__}:echo", "reward.functions")
    function.check_keywords({"Answer"})
    assert function.call_each([{"Answer": "007"}], None) == ["007"]

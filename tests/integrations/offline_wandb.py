"""Start offline wandb runs, and read back what they recorded."""

import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST = 1, 4


@pytest.fixture(scope="module")
def private_wandb(tmp_path_factory):
    """Keeps wandb offline, and its staging files out of the home folder."""
    folder = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_CONSOLE", "off")
        patch.setenv("WANDB_SILENT", "true")
        for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(folder))
        wandb.teardown()
        yield folder
        wandb.teardown()


@dataclass
class Recorded:
    """`rows` is the history. A histogram or a table is a dict there."""

    files: object
    rows: list = field(default_factory=list)
    alerts: list = field(default_factory=list)
    step_keys: dict = field(default_factory=dict)

    def column(self, key):
        return {row["step"]: row[key] for row in self.rows if key in row}

    def table(self, key, step):
        stored = json.loads((self.files / self.column(key)[step]["path"]).read_text())
        return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def read_run(folder):
    """The one finished offline run under `folder`."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    recorded = Recorded(path.parent / "files")
    for record in _records(path.read_bytes()):
        if record.HasField("history"):
            recorded.rows.append(_row(record.history.item))
        elif record.HasField("alert"):
            recorded.alerts.append(record.alert)
        elif record.HasField("metric"):
            recorded.step_keys[record.metric.name] = record.metric.step_metric
    return recorded


def _row(items):
    row = defaultdict(dict)
    for item in items:
        key, *inner = item.nested_key or [item.key]
        if inner:
            row[key][".".join(inner)] = json.loads(item.value_json)
        else:
            row[key] = json.loads(item.value_json)
    return dict(row)


def _records(data):
    """The file is a LevelDB log: a record is cut into fragments at the ends of fixed-size blocks."""
    at, fragments = _HEADER, b""
    while at + _HEADER <= len(data):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        fragments += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(fragments)
            fragments = b""

"""Reading what wandb wrote offline."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_BYTES, HEADER_BYTES = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log: records cut into chunks that never cross a block."""
    data, position, pending = path.read_bytes(), HEADER_BYTES, b""
    while position + HEADER_BYTES <= len(data):
        if (left := BLOCK_BYTES - position % BLOCK_BYTES) < HEADER_BYTES:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER_BYTES + length
        pending += data[position - length : position]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def offline_runs(folder):
    """For each run: its stage, its run record, its history and its folder."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        every = list(records(path))
        run = next(record.run for record in every if record.HasField("run"))
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in every
            if record.HasField("history")
        ]
        yield run.display_name.rpartition("/")[2].rpartition("-")[0], run, history, path.parent

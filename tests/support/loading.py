"""Loads a model without an engine. Run as `loading.py MODEL SETTINGS_AS_JSON`, it measures that."""

import json
import re
import sys
from pathlib import Path

from nereid.devices import open_device
from nereid.engine.loading import LoadedModel
from nereid.model.checkpoint import open_checkpoint
from nereid.model.shard import WHOLE
from nereid.settings import Settings


def opened(**settings):
    return open_device(Settings(**{"kv_cache_tokens": 256} | settings))


def load(model, shard=WHOLE, **settings):
    return LoadedModel(opened(**settings), open_checkpoint(str(model)), shard)


def write_rules(folder, *rules):
    """Gives the file's path."""
    tables = ("".join(f"{k} = {json.dumps(v)}\n" for k, v in rule.items()) for rule in rules)
    (folder / "rules.toml").write_text("".join(f"[[rule]]\n{table}" for table in tables))
    return str(folder / "rules.toml")


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    settings = Settings(model=sys.argv[1], **json.loads(sys.argv[2]))
    device, checkpoint = open_device(settings), open_checkpoint(settings.model)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    idle, loaded = _status("VmRSS"), LoadedModel(device, checkpoint)
    final = sum(buffer.nbytes for buffer in loaded._buffers.buffers())
    print(json.dumps({"final": final, "peak": _status("VmHWM") - idle}))

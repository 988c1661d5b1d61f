import argparse
import json
import sys
import tempfile
from pathlib import Path

import transformers

from soak.run import soak

parser = argparse.ArgumentParser("make soak")
parser.add_argument("--requests", type=int, default=20_000, help="Besides those that kills fail.")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--minutes", type=float, default=60, help="The run fails if it takes longer.")
arguments = parser.parse_args()
transformers.logging.disable_progress_bar()
folder = Path(tempfile.mkdtemp(prefix="soak-"))
print(f"The server's log is {folder / 'server.log'}", file=sys.stderr)
figures, problems = soak(folder, arguments.requests, arguments.seed, 60 * arguments.minutes)
print(json.dumps(figures, indent=2))
print(*problems[:30], f"{len(problems)} problems" if problems else "passed", sep="\n")
sys.exit(bool(problems))

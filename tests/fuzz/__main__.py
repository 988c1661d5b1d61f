import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from fuzz.json_mutation import mutate_json

FINDINGS = Path(__file__).with_name("findings")
CAPS = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=4096"]  # for each input

parser = argparse.ArgumentParser("make fuzz")
parser.add_argument("targets", nargs="*", help="Default: all of them, one after another.")
parser.add_argument("--seconds", type=int, default=60, help="For each target.")
arguments = parser.parse_args()
with atheris.instrument_imports(include=["nereid", "nereid_client", "gguf", "tomllib"]):
    from fuzz.targets import TARGETS
for unknown in set(arguments.targets) - set(TARGETS):
    parser.error(f"there is no target {unknown!r}, only {', '.join(TARGETS)}")

names = arguments.targets or list(TARGETS)
if len(names) > 1:  # libFuzzer ends its process
    command = [sys.executable, "-m", "fuzz", f"--seconds={arguments.seconds}"]
    failed = [name for name in names if subprocess.run([*command, name]).returncode]
    sys.exit(f"failed: {', '.join(failed)}; the inputs are in {FINDINGS}" if failed else 0)

target = TARGETS[names[0]]


def mutate(data, max_size, seed):
    mutated = mutate_json(data, target.words, seed) if target.is_json and seed % 4 else None
    return (mutated or atheris.Mutate(data, max_size))[:max_size]


folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{names[0]}-"))
(corpus := folder / "corpus").mkdir()
for index, seed in enumerate(target.seeds):
    (corpus / str(index)).write_bytes(seed)
    target.run(seed)  # whatever it imports is then not charged to an input
words = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
(folder / "words").write_text("".join(f'"{word}"\n' for word in words))
flags = [f"-max_total_time={arguments.seconds}", f"-dict={folder / 'words'}", "-verbosity=0"]
flags += [f"-artifact_prefix={FINDINGS / names[0]}-", "-print_final_stats=1", *CAPS]
atheris.Setup([sys.argv[0], str(corpus), *flags], target.run, custom_mutator=mutate)
atheris.Fuzz()

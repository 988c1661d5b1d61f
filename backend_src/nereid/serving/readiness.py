"""Makes Triton's own readiness follow the supervisor's view of the server.

Triton 2.51 never asks a loaded model how it is, but it is not ready while any version of any model
has failed to load. So the repository gets one more model, whose config the supervisor breaks and
mends. Triton polls for that, which also keeps loading and unloading closed to clients.
"""

import shutil
from pathlib import Path

from nereid.serving.tritonserver import MODEL_REPOSITORY

SENTINEL = "readiness"
MISSING_BACKEND = "nereid_is_not_ready"
# The sentinel model is an ensemble, because that needs no process.
_VALID_CONFIG = """platform: "ensemble"
max_batch_size: 1
input { name: "text_input" data_type: TYPE_STRING dims: [ 1 ] }
output { name: "input_ids" data_type: TYPE_INT32 dims: [ -1 ] }
ensemble_scheduling { step {
  model_name: "preprocessing"
  model_version: -1
  input_map { key: "text_input" value: "text_input" }
  output_map { key: "input_ids" value: "input_ids" }
} }
"""
_BROKEN_CONFIG = f'backend: "{MISSING_BACKEND}"\n'


class ModelRepository:
    """A private copy of the repository, so polling reloads nothing when Nereid's files change."""

    def __init__(self, path: Path, postprocessing_instances: int) -> None:
        self.path, self.version = path, 1
        shutil.copytree(MODEL_REPOSITORY, path, ignore=shutil.ignore_patterns("__pycache__"))
        config = path / "postprocessing" / "config.pbtxt"
        count = f"count: {postprocessing_instances} "
        config.write_text(config.read_text().replace("count: 1 ", count))
        for model in path.glob("*/*/model.py"):
            # A file in the way of Python's cache, which Triton would take for a change.
            model.with_name("__pycache__").touch()
        for version in "12":
            (path / SENTINEL / version).mkdir(parents=True)
        self._config = ""
        self.set_ready(is_ready=True, version_is_loaded=False)

    def set_ready(self, is_ready: bool, version_is_loaded: bool) -> bool:
        """Mends or breaks the sentinel's config, and returns whether that changed it.

        A loaded version survives a failed reload, so it is the other that has to break. A failed
        one counts until it loads, so the same one is mended.
        """
        if version_is_loaded and not is_ready:
            self.version = 2 if self.version == 1 else 1
        policy = f"version_policy {{ specific {{ versions: [ {self.version} ] }} }}\n"
        config = (_VALID_CONFIG if is_ready else _BROKEN_CONFIG) + policy
        if config == self._config:
            return False
        unfinished = self.path.with_name("sentinel.pbtxt")
        unfinished.write_text(config)
        unfinished.replace(self.path / SENTINEL / "config.pbtxt")
        self._config = config
        return True

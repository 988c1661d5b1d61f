"""One update across replicas. None writes until all have checked the files and fallen idle."""

from collections.abc import Iterable

from nereid.engine.outputs import Output
from nereid.errors import Unavailable
from nereid.serving import protocol


class WeightsRollout:
    def __init__(self, request: protocol.Update, replicas: Iterable[int]) -> None:
        self.request = request
        self.members = set(replicas)  # one that fails drops out, and is restarted later
        self.is_committed = False
        self._ready: set[int] = set()
        self._done: set[int] = set()
        self._success: Output | None = None
        self._failure: Output | None = None

    def on_output(self, replica: int, output: Output) -> None:
        if output.error:
            self._failure = output
            is_refusal = not self.is_committed and output.error_code != Unavailable.code
            self.members -= set(self.members) if is_refusal else {replica}
        elif output.is_last:
            self._success = output
            self._done.add(replica)
        else:
            self._ready.add(replica)

    @property
    def may_commit(self) -> bool:
        return bool(self.members) and self.members <= self._ready and not self.is_committed

    @property
    def result(self) -> Output | None:
        """The output for the client, or None while any replica is still at work."""
        return (self._success or self._failure) if self.members <= self._done else None

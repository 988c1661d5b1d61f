from pathlib import Path

from torch import profiler


class HabanaProfile:
    def __init__(
        self,
        warmup=0,
        active=0,
        record_shapes=True,
        with_stack=False,
        name="",
        output_dir="./hpu_profile",
        wait=0,
    ):
        wrapped = profiler.profile(
            schedule=profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=1),
            on_trace_ready=profiler.tensorboard_trace_handler(str(Path(output_dir, name))),
            record_shapes=record_shapes,
            with_stack=with_stack,
        )
        self.start, self.step, self.stop = wrapped.start, wrapped.step, wrapped.stop

"""The environment variables by which `nereid serve` speaks to Triton's stubs. None is a setting.

Under a plain `tritonserver` they are all unset.
"""

# The pid of `nereid serve`, which owns the engine, so that it outlives a restart of Triton.
OWNER_VARIABLE = "NEREID_ENGINE_OWNER"
# The folder of the stubs' heartbeat files, each named by its pid.
HEARTBEATS_VARIABLE = "NEREID_HEARTBEATS"
# The file that orders the instances of `postprocessing`, if there are several.
CHUNK_ORDER_VARIABLE = "NEREID_CHUNK_ORDER"
# How often Triton has been restarted, for the metrics.
RESTARTS_VARIABLE = "NEREID_TRITON_RESTARTS"

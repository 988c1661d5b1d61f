"""`nereid bench`: latency and throughput of streams, at one load or several."""

"""The parts of a layer. Each file has one kind: its sizes, tensor names, sharding and cache."""

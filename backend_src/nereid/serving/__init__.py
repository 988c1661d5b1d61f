"""The processes of a server: the engine, the links to it, Triton, and their supervisor."""

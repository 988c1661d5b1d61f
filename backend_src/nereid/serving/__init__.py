"""The processes of a server: the engines, their router and links, Triton, and a supervisor."""

"""OpenAI's and TGI's HTTP APIs. It is only a client of Triton, so it can run on another host."""

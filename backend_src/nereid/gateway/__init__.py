"""OpenAI's, Anthropic's and TGI's HTTP APIs, served by a client of Triton that can run anywhere."""

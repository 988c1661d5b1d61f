"""The HTTP routes of OpenAI and TGI, as a client of Triton."""

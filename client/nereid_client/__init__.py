"""Streams from a Nereid server over Triton's gRPC protocol."""

from nereid_client.aio import AsyncClient, AsyncConversation
from nereid_client.blocking import Client, Conversation
from nereid_client.errors import (
    DeadlineExceeded,
    InvalidRequest,
    NereidError,
    Overloaded,
    Unavailable,
    UnknownConversation,
)
from nereid_client.types import (
    Completion,
    Details,
    Embedding,
    EmbeddingOptions,
    Message,
    Options,
    Prompt,
)

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "Client",
    "Completion",
    "Conversation",
    "DeadlineExceeded",
    "Details",
    "Embedding",
    "EmbeddingOptions",
    "InvalidRequest",
    "Message",
    "NereidError",
    "Options",
    "Overloaded",
    "Prompt",
    "Unavailable",
    "UnknownConversation",
]

"""Streams from a Nereid server over Triton's gRPC protocol."""

from nereid_client.aio import AsyncClient, AsyncConversation
from nereid_client.blocking import Client, Conversation
from nereid_client.connection import Tls
from nereid_client.errors import (
    DeadlineExceeded,
    InvalidRequest,
    NereidError,
    Overloaded,
    Unauthorized,
    Unavailable,
    UnknownConversation,
)
from nereid_client.types import (
    Completion,
    Details,
    Embedding,
    EmbeddingOptions,
    Message,
    ModelCard,
    Options,
    Prompt,
    Token,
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
    "ModelCard",
    "NereidError",
    "Options",
    "Overloaded",
    "Prompt",
    "Tls",
    "Token",
    "Unauthorized",
    "Unavailable",
    "UnknownConversation",
]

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
from nereid_client.parsing.events import (
    ArgumentsDelta,
    AssistantTurn,
    CallEnd,
    CallStart,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
    ToolCall,
)
from nereid_client.parsing.reply_parser import ReplyParser
from nereid_client.types import (
    ChatFormat,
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
    "ArgumentsDelta",
    "AssistantTurn",
    "AsyncClient",
    "AsyncConversation",
    "CallEnd",
    "CallStart",
    "ChatFormat",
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
    "ReasoningDelta",
    "ReplyEvent",
    "ReplyParser",
    "TextDelta",
    "Tls",
    "Token",
    "ToolCall",
    "Unauthorized",
    "Unavailable",
    "UnknownConversation",
]

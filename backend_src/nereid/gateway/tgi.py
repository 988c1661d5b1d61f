"""The API of Hugging Face's Text Generation Inference."""

from contextlib import aclosing
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from nereid.gateway import large_replies
from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.model import IndexedParts, guide, likeliest_first
from nereid.gateway.openai.completions import MAX_PROMPTS
from nereid.gateway.request_context import Events, RequestContext
from nereid.gateway.status import VERSION
from nereid.gateway.vocabulary import IncrementalDetokenizer, Vocabulary, finite
from nereid.options import MAX_SEQUENCES, MAX_TOP_LOG_PROBS
from nereid_client import Completion

MAX_STOPS = 32
NO_OP_VALUES = {"watermark": (False,)}
FINISH_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
# The parameters that Triton takes under the same names.
SAME_NAMES = (
    *("top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty"),
    *("seed", "truncate"),
)
# Triton names the tensor at fault. These are the parameters that the caller knows.
FIELDS = {
    "text_input": "inputs",
    "max_tokens": "max_new_tokens",
    "stop_words": "stop",
    "guided_decoding_guide": "grammar",
    "lora_name": "adapter_id",
}
ERRORS = {
    400: (422, "validation"),
    413: (413, "validation"),
    429: (429, "overloaded"),
    500: (424, "generation"),
    503: (503, "incomplete_generation"),
}


class Grammar(StrictBody):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: str | dict[str, Any]

    def options(self) -> dict[str, Any]:
        value: Any = self.value
        if self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)  # this type wraps it, beside a name
        return guide("regex" if self.type == "regex" else "json_schema", value)


class GenerateParameters(StrictBody):
    max_new_tokens: int = 100
    do_sample: bool = False
    temperature: Annotated[float, Meta(gt=0)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Meta(gt=0)] = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Annotated[tuple[str, ...], Meta(max_length=MAX_STOPS)] = ()
    truncate: int | None = None
    grammar: Grammar | None = None
    best_of: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[int, Meta(ge=0, le=MAX_TOP_LOG_PROBS)] = 0
    adapter_id: str = ""

    @property
    def samples(self) -> bool:
        is_warped = (self.temperature, self.top_k, self.top_p, self.typical_p) != (1, 0, 1, 1)
        return self.do_sample or is_warped

    def options(self) -> dict[str, Any]:
        """Triton's options. They override all of the generation config, which TGI ignores."""
        if self.best_of > 1 and not self.samples:
            raise ApiError("best_of: it needs sampling, or the sequences would be the same")
        return (
            {name: getattr(self, name) for name in SAME_NAMES}
            | dict.fromkeys(("min_tokens", "min_p", "epsilon_cutoff", "eta_cutoff"), 0)
            | (self.grammar.options() if self.grammar else {})
            | {
                "max_tokens": self.max_new_tokens,
                "temperature": self.temperature if self.samples else 0,
                "stop_words": self.stop,
                "beam_width": 1,
                "num_return_sequences": self.best_of,
                "return_log_probs": True,
                "return_details": self.samples,  # for the seed
                "num_top_log_probs": self.top_n_tokens,
                "return_prompt_log_probs": self.decoder_input_details,
            }
        )


class GenerateRequest(StrictBody):
    inputs: Annotated[str, Meta(min_length=1)]
    # TGI samples if there are no parameters at all.
    parameters: dict[str, Any] = field(default_factory=lambda: {"do_sample": True})
    stream: bool | None = None


class SequenceFormatter:
    """Formats one sequence for TGI. The text is its tokens', so it includes a stop sequence."""

    def __init__(self, prompt: str, parameters: GenerateParameters, vocabulary: Vocabulary) -> None:
        self._parameters, self._vocabulary = parameters, vocabulary
        self._detokenizer = IncrementalDetokenizer(vocabulary)
        self._texts = [prompt if parameters.return_full_text else ""]
        self._count = 0

    def events(self, part: Completion) -> list[dict[str, Any]]:
        """A stream event for each of the part's tokens."""
        events: list[dict[str, Any]] = []
        for at, (token, log_prob) in enumerate(zip(part.token_ids, part.log_probs, strict=True)):
            is_last = bool(part.finish_reason) and at + 1 == len(part.token_ids)
            self._texts.append(self._detokenizer.add(token, is_last))
            self._count += 1
            event = {"index": self._count, "token": self._token(token, log_prob, self._texts[-1])}
            if part.top_log_probs:
                event["top_tokens"] = [self._token(*x) for x in part.top_log_probs[at].items()]
            events.append(event | {"generated_text": None, "details": None})
        if part.finish_reason:
            events[-1]["generated_text"] = "".join(self._texts)
            if self._parameters.details:
                events[-1]["details"] = self._ending(part) | {"input_length": part.prompt_tokens}
        return events

    def whole(self, reply: Completion) -> dict[str, Any]:
        events, detokenizer = self.events(reply), IncrementalDetokenizer(self._vocabulary)
        prefill = [
            {
                "id": token,
                "text": self._shown(token, detokenizer.add(token)),
                "logprob": finite(log_prob) if at else None,
            }
            for at, (token, log_prob) in enumerate(
                zip(reply.prompt_ids, reply.prompt_log_probs, strict=True)
            )
        ]
        tops = (
            {"top_tokens": [event["top_tokens"] for event in events]} if reply.top_log_probs else {}
        )
        return (
            self._ending(reply)
            | tops
            | {
                "generated_text": events[-1]["generated_text"],
                "prefill": prefill,
                "tokens": [event["token"] for event in events],
            }
        )

    def _ending(self, part: Completion) -> dict[str, Any]:
        # Only the first sequence reports the seed, since without best_of it repeats only that one.
        details = part.details if self._parameters.samples and not part.index else None
        return {
            "finish_reason": FINISH_REASONS[part.finish_reason],
            "generated_tokens": self._count,
            "seed": details and details.used_seed,
        }

    def _token(self, token: int, log_prob: float, text: str | None = None) -> dict[str, Any]:
        shown = self._shown(token, self._vocabulary.text([token]) if text is None else text)
        is_special = self._vocabulary[token].is_special
        return {"id": token, "text": shown, "logprob": finite(log_prob), "special": is_special}

    def _shown(self, token: int, text: str) -> str:
        return self._vocabulary.label(token) if self._vocabulary[token].is_special else text


async def generate(context: RequestContext) -> Any:
    return await _answer(context, stream=False)


async def generate_stream(context: RequestContext) -> Any:
    return await _answer(context, stream=True)


async def generate_either(context: RequestContext) -> Any:
    """`POST /`, which huggingface_hub calls."""
    if read_as(GenerateRequest, context.body).stream:
        return await generate_stream(context)
    return [await generate(context)]


async def info(context: RequestContext) -> Any:
    card = await context.model.card()
    return {
        "model_id": card.name,
        "model_sha": card.revision,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": card.max_requests,
        "max_best_of": MAX_SEQUENCES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": card.context_length - 1,
        "max_input_length": card.context_length - 1,  # its older name
        "max_total_tokens": card.context_length,
        "max_client_batch_size": MAX_PROMPTS,
        "validation_workers": 1,
        "router": "nereid",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }


async def health(context: RequestContext) -> Any:
    if not await context.model.is_serving():
        raise ApiError("the model is not ready", 503, "unavailable")
    return {"status": "ok"}


def format_error(failure: ApiError) -> tuple[int, Any]:
    status, kind = ERRORS.get(failure.status, (failure.status, failure.code))
    return status, {"error": failure.renamed(FIELDS), "error_type": kind}


async def _answer(context: RequestContext, stream: bool) -> Any:
    request = read_as(GenerateRequest, context.body)
    parameters = read_as(GenerateParameters, request.parameters, NO_OP_VALUES)
    if request.stream and not stream:
        raise ApiError("stream: /generate does not stream; use /generate_stream")
    if stream and (parameters.best_of > 1 or parameters.decoder_input_details):
        name = "best_of" if parameters.best_of > 1 else "decoder_input_details"
        raise ApiError(f"{name}: a stream has no place for it")
    context.lora_name = parameters.adapter_id or None
    prompt, options = request.inputs, parameters.options() | context.common_options
    vocabulary = await context.model.vocabulary()
    parts = await context.model.run([prompt], options, context.arrived, stream)
    if stream:
        return _stream(parts, SequenceFormatter(prompt, parameters, vocabulary))
    (first,) = [reply async for _, reply in parts]
    replies = likeliest_first([first, *first.others])
    best, *others = await large_replies.build(
        large_replies.count_log_probs(replies),
        lambda: [SequenceFormatter(prompt, parameters, vocabulary).whole(x) for x in replies],
    )
    answer = {"generated_text": best.pop("generated_text")}
    if parameters.details or parameters.decoder_input_details:
        answer["details"] = best | ({"best_of_sequences": others} if others else {})
    return answer


async def _stream(parts: IndexedParts, formatter: SequenceFormatter) -> Events:
    async with aclosing(parts):
        async for _, part in parts:
            yield formatter.events(part)

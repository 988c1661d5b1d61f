"""Reads a request in the form of vLLM's backend. It is no ensemble, so it sees cancellations."""

from functools import partial
from typing import Any

from msgspec import structs

from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import EMPTY_TEXT, RequestInputs, TokenizingJob
from nereid.backend.tokenizing import INLINE_BYTES
from nereid.backend.vllm import config
from nereid.backend.vllm.reply import VllmReply
from nereid.backend.vllm.sampling import read_sampling
from nereid.errors import InvalidRequest
from nereid.logs import as_request_error
from nereid.options import MAX_TOP_LOG_PROBS, Options, PromptOptions
from nereid.serving import protocol
from nereid.text.prompts import check_size


class VllmModel(AsyncTritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            reply = VllmReply(request, self.tokenizer, self.settings.max_reply_log_probs)
            self.loop.post(partial(self.loop.open, reply))
            try:
                job = self._read(request, reply)
                if job.size <= INLINE_BYTES:
                    self.loop.post(partial(self.loop.send, reply, job.run()))
                else:
                    self.loop.post(partial(self._enqueue, reply, job))
            except Exception as error:
                self.loop.post(partial(self.loop.fail, reply, as_request_error(error)))

    def _enqueue(self, reply: VllmReply, job: TokenizingJob[protocol.Submit]) -> None:
        self.loop.set_deadline(reply, reply.options.deadline_ms)
        self.lanes.enqueue(reply, job, partial(self.loop.send, reply))

    def _read(self, request: Any, reply: VllmReply) -> TokenizingJob[protocol.Submit]:
        inputs = RequestInputs(request, self.settings.max_prompt_bytes)
        for tensor in config.UNSUPPORTED:
            if inputs.get(tensor):
                raise InvalidRequest(f"{tensor.name}: this input is not supported")
        text, stream = inputs.get(config.TEXT_INPUT), bool(inputs.get(config.STREAM))
        excludes = inputs.get(config.EXCLUDE_INPUT)
        if stream and excludes is False:
            raise InvalidRequest("exclude_input_in_output: it cannot be false in a stream")
        reply.echo = "" if stream or excludes else text
        reply.additional_outputs = [
            x for flag, x in config.RETURN_FLAGS.items() if inputs.get(flag)
        ]
        options, prompt_options, reply.delivery = read_sampling(
            self._sampling_text(request, inputs), stream
        )
        reply.options = _with_needed_log_probs(options, reply)
        return TokenizingJob(len(text), partial(self._tokenized, reply, text, prompt_options))

    def _tokenized(self, reply: VllmReply, text: str, options: PromptOptions) -> protocol.Submit:
        prompt = self.tokenizer.encode(text, options)
        if not prompt:
            raise InvalidRequest(EMPTY_TEXT)
        return reply.request_for(prompt)

    def _sampling_text(self, request: Any, inputs: RequestInputs) -> str:
        text: str | None = inputs.get(config.SAMPLING_PARAMETERS)
        if text is not None:
            return text
        try:
            text = str(request.parameters())
        except UnicodeDecodeError:
            raise InvalidRequest("the request's parameters are not valid UTF-8") from None
        check_size("the request's parameters", len(text), self.settings.max_prompt_bytes)
        return text


def _with_needed_log_probs(options: Options, reply: VllmReply) -> Options:
    """Asks the engine for log probabilities only if an output will carry them."""
    asked = {output.name for output in reply.additional_outputs}
    lists = options.return_log_probs and "logprobs" in asked
    reply.listed_log_probs = options.num_top_log_probs if lists else None
    return structs.replace(
        options,
        return_log_probs=lists or "cumulative_logprob" in asked,
        num_top_log_probs=MAX_TOP_LOG_PROBS * lists,  # all, to find the chosen token's rank
    )

"""SmolVLM through Triton, the client, the commands and the gateway, against transformers."""

import base64
import contextlib
import functools
import json
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import torch
import transformers

from nereid.engine.images.loading import with_images
from nereid.errors import StartupError
from nereid.gateway.images import parse_hosts
from nereid.model.checkpoint import open_checkpoint
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer
from nereid_client import InvalidRequest
from support.commands import nereid
from support.guides import follow
from support.images import SMOLVLM, Truth, data_url, disc, noise, saved, turn
from support.models import user
from support.server import RawStream, serving

# One tile for each image, not 13, which would take most of a minute on two cores.
SCALING = {"do_image_splitting": False}
MAX_BYTES = 6 << 20
IMAGES = {"red": disc("red"), "blue": disc("blue")}
QUESTION = "What color is the circle?"
ASKED = [turn(None, QUESTION)]


class Files(BaseHTTPRequestHandler):
    """Serves images well and badly."""

    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        if kind == "slow":
            self.server.stopping.wait(30)
            return
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("location", f"/{rest}" if kind == "to" else self.path)
        self.end_headers()
        bodies = {"red": saved(IMAGES["red"]), "huge": bytes(MAX_BYTES + 1), "page": b"<html>"}
        with contextlib.suppress(OSError):
            self.wfile.write(bodies.get(kind, b""))

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def file_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as host:
        host.asked, host.stopping = [], threading.Event()
        host.address = f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.stopping.set()
        host.shutdown()


@pytest.fixture(scope="module")
def listed():
    with file_host() as host:
        yield host


@pytest.fixture(scope="module")
def server(tmp_path_factory, listed):
    flags = ["--dtype=float32", "--max-images=3", f"--max-image-bytes={MAX_BYTES}"]
    flags += [f"--image-processor={json.dumps(SCALING)}", "--kv-cache-tokens=4096"]
    flags += [f"--image-hosts={listed.address}", "--image-fetch-seconds=2"]
    with serving(tmp_path_factory.mktemp("images"), SMOLVLM, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def truth():
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return Truth(model, transformers.AutoProcessor.from_pretrained(SMOLVLM, **SCALING))


@pytest.fixture(scope="module")
def answer(truth):
    """transformers' prompt ids, tokens and text for the question about one of IMAGES."""

    @functools.cache
    def ask(colour):
        prompt, tokens, _ = truth.reply(ASKED, [IMAGES[colour]], 12, eos_token_id=49279)
        return prompt, tokens, truth.processor.decode(tokens, skip_special_tokens=True)

    return ask


@pytest.fixture
def api(server):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.api_port}/v1", api_key="-", max_retries=0
    )


def chat(api, *urls, **options):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    return api.chat.completions.create(
        model=SMOLVLM, messages=messages, max_tokens=12, temperature=0, **options
    )


def test_two_images_of_one_size_get_their_own_answers(client, answer):
    def ask(colour):
        return client.generate(user(QUESTION), images=[IMAGES[colour]], max_tokens=12)

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, IMAGES))
    for colour, reply in zip([*IMAGES] * 2, replies + list(map(ask, IMAGES)), strict=True):
        prompt, tokens, _ = answer(colour)
        assert (reply.prompt_tokens, reply.token_ids) == (len(prompt), tokens)
        assert colour in reply.text.lower()
    assert reply.cached_tokens > 64


def test_a_chat_is_rendered_with_its_images_tokens(server, listed, answer):
    image = {"type": "image_url", "image_url": {"url": f"http://{listed.address}/red"}}
    body = {"messages": user([image, {"type": "text", "text": QUESTION}])}
    with server.http("/v1/chat/completions/render", body, server.api_port) as reply:
        assert json.load(reply) == {"token_ids": answer("red")[0]}


def test_a_photo_is_cut_into_the_tiles_of_transformers():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    checkpoint = with_images(open_checkpoint(SMOLVLM), Settings())
    for size in [(640, 480), (300, 1201), (1001, 250)]:
        expected = Truth(None, processor).inputs(ASKED, [image := noise(*size)])["input_ids"]
        assert Tokenizer(checkpoint.tokenizer).encode(ASKED, images=[image]) == expected[0].tolist()


def test_the_tensor_takes_bytes_and_data_urls(server, answer):
    prompt, _, text = answer("red")
    common = {"max_tokens": 12, "images": [saved(IMAGES["red"])]}
    with RawStream(server) as stream:
        for values in ({"messages": json.dumps(ASKED)}, {"input_ids": prompt}):
            (response,) = stream.ask("ensemble", common | values)
            assert response["text_output"].item().decode() == text
    body = {"messages": json.dumps(ASKED), "images": data_url(IMAGES["red"]), "max_tokens": 12}
    with server.http("/v2/models/ensemble/generate", body) as response:
        assert json.load(response)["text_output"] == text


def test_a_conversation_encodes_each_image_once(server, client, truth):
    green, yellow, again = disc("green"), disc("yellow"), "And this one?"
    before = server.metric("images_encoded_total")
    with client.conversation() as conversation:
        first = conversation.generate(QUESTION, images=[green], max_tokens=6)
        with pytest.raises(InvalidRequest, match=r"images\[1\]: it cannot be decoded"):
            conversation.generate(again, images=[saved(noise(99, 99))[:999]])
        second = conversation.generate(again, images=[yellow], max_tokens=6)
        third = conversation.generate("Which came first?", max_tokens=6, ignore_eos=True)
        with pytest.raises(InvalidRequest, match="4 are over the limit of 3"):
            conversation.generate("More.", images=[green, yellow])
    messages = [*ASKED, turn(first.text, role="assistant"), turn(None, again)]
    messages += [turn(second.text, role="assistant"), turn("Which came first?")]
    assert third.token_ids == truth.reply(messages, [green, yellow], 6)[1]
    assert third.cached_tokens > 128
    assert server.metric("images_encoded_total") == before + 2


def test_the_commands_send_files(server, answer, tmp_path):
    for colour, image in IMAGES.items():
        image.save(tmp_path / f"{colour}.png")
    flags, texts = ["--url", server.url, "--max-tokens=12"], [answer(x)[2] for x in IMAGES]
    asked = nereid("generate", *flags, "--image", tmp_path / "red.png", QUESTION)
    assert asked[:2] == (0, f"{texts[0]}\n")
    lines = f"{QUESTION}\n/new\n/image nothing.png\n/image {tmp_path}/blue.png\n{QUESTION}\n"
    _, printed, errors = nereid(
        "chat", *flags, "--image", tmp_path / "red.png", stdin=lines.encode()
    )
    assert printed.splitlines() == texts
    assert "cannot read nothing.png" in errors


def test_each_api_takes_images(server, api, answer):
    (prompt, _, text), url = answer("blue"), data_url(IMAGES["blue"])
    reply = chat(api, url)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, len(prompt))
    assert "".join(x.choices[0].delta.content or "" for x in chat(api, url, stream=True)) == text

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    ask = functools.partial(
        api.responses.create, model=SMOLVLM, max_output_tokens=12, temperature=0
    )
    response = ask(input=[{"role": "user", "content": content}])
    assert response.output_text == text
    later = ask(input="Is it red?", previous_response_id=response.id)
    assert later.usage.input_tokens_details.cached_tokens > 64

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    body = {"model": SMOLVLM, "max_tokens": 12, "messages": [{"role": "user", "content": content}]}
    body["temperature"] = 0
    with server.http("/v1/messages", body, server.api_port) as response:
        assert json.load(response)["content"][0]["text"] == text
    with server.http("/v1/messages/count_tokens", body, server.api_port) as response:
        assert json.load(response)["input_tokens"] == len(prompt)


def test_only_images_may_take_a_body_past_its_limit(server, api):
    large = data_url(noise(1200, 1200))
    assert len(large) > Settings().max_body_bytes
    assert chat(api, large).choices[0].message.content
    body = {"model": SMOLVLM, "messages": user("word " * (len(large) // 5))}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.http("/v1/chat/completions", body, server.api_port)
    assert refusal.value.code == 413


def test_a_listed_host_is_fetched_from(api, listed, answer):
    for path in ("red", "to/to/to/red"):
        reply = chat(api, f"http://{listed.address}/{path}")
        assert reply.choices[0].message.content == answer("red")[2]


def test_a_signed_url_is_fetched_as_it_is_written(api, listed):
    listed.asked.clear()
    signed = "/red/a%3Ab%2fc%7E?key=x%2Fy%3Az%2B+%3D&name="
    chat(api, f"HTTP://{listed.address}/to{signed}caf\u00e9 1#part")
    assert listed.asked == [f"{start}{signed}caf%C3%A9%201" for start in ("/to", "")]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{listed}/missing", "the status 404"),
        ("http://{listed}/page", "it is not a PNG"),
        ("http://{listed}/huge", "--max-image-bytes"),
        ("http://{listed}/slow", "within 2 s"),
        ("http://{listed}/loop", "more than 3 times"),
        ("https://{listed}/red", "could not be fetched"),
        ("http://{other}/red", "not in --image-hosts"),
        ("http://{listed}/to//{other}/red", "redirects to a URL that has a host that is not in"),
        ("http://{listed}@{other}/red", "without a user's name"),
        ("file://{file}", "is not a data URL"),
        ("{file}", "is not a data URL"),
        ("http://[", "is not valid"),
        ("data:image/png;base64," + base64.b64encode(b"text").decode(), "it is not a PNG"),
    ],
)
def test_a_bad_picture_is_refused_by_its_place(api, listed, url, cause, tmp_path):
    IMAGES["red"].save(file := tmp_path / "red.png")
    with file_host() as other:
        url = url.format(listed=listed.address, other=other.address, file=file)
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(api, data_url(IMAGES["red"]), url)
        assert not other.asked
    assert refusal.value.body["message"].startswith("messages[0].content[1]: ")
    assert cause in refusal.value.body["message"]


def test_nothing_is_fetched_for_a_request_that_is_refused(api, listed):
    listed.asked.clear()
    with pytest.raises(openai.BadRequestError, match="4 images are over the limit of 3"):
        chat(api, *[f"http://{listed.address}/red"] * 4)
    assert not listed.asked


@pytest.mark.parametrize("hosts", ["http://a.test", "*.a.test", "a.test:port", "a.test b.test"])
def test_a_list_of_hosts_is_checked(hosts):
    assert parse_hosts(None) == set()
    assert parse_hosts("A.test, [::1]:81") == {("a.test", None), ("::1", 81)}
    with pytest.raises(StartupError, match="expected HOST or HOST:PORT"):
        parse_hosts(hosts)


def test_the_guide_prints_what_it_shows(server, tmp_path):
    follow("docs/images.md", tmp_path, server)

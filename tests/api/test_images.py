"""Images on every route. The core is scripted, except where a test starts a real server."""

import json
import resource
import threading
from array import array
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from redline.engine.frontend.images import fetching, loader
from redline.spec.images import image_key
from redline.spec.messages import WantPixels
from tests.api.scripted import PATIENCE, ScriptedServer
from tests.api.served import Served
from tests.pictures import (
    PLACEHOLDER,
    SEEING,
    TOKEN,
    base64_of,
    bombs,
    data_url,
    file_of,
    picture,
    reference_logprobs,
)

CHAT, MESSAGES, RESPONSES = ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
WIDE, TALL = picture(48, 16, 1), picture(16, 40, 2)  # 12 and 10 tokens
NOTE = "[The image here was left out, because"


def image_part(route, image):
    is_url = isinstance(image, str)
    url = image if is_url else data_url(image)
    if route == MESSAGES and is_url:
        return {"type": "image", "source": {"type": "url", "url": url}}
    if route == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": base64_of(image)}
        return {"type": "image", "source": source}
    if route == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def question(route, *images):
    text = {"type": "input_text" if route == RESPONSES else "text", "text": "See?"}
    return {"role": "user", "content": [text, *(image_part(route, each) for each in images)]}


def tool_turn(route, image):
    """A call, and its result with an image."""
    content = [image_part(route, image)]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": content}]
    if route == MESSAGES:
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": content}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def body_of(route, *messages, **more):
    if route == RESPONSES:
        return {"input": messages, "max_output_tokens": 1, **more}
    return {"messages": messages, "max_tokens": 1, **more}


def prompt_of(server, route, *messages, **more):
    """The text of the prompt that reaches the core, and its images' spans."""
    server.play("a")
    server.post(route, **body_of(route, *messages, **more))
    submit = server.submitted()
    ids, images = array("i", submit.prompt).tolist(), submit.sampling.images
    assert all(ids[each.start : each.end] == [TOKEN] * each.tokens for each in images)
    return server.processor.tokenizer.decode(ids, skip_special_tokens=False), images


def refusal(server, route, *messages):
    response = server.http.post(route, json=body_of(route, *messages))
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def with_tokens(count):
    return PLACEHOLDER.replace("<|image_pad|>", "<|image_pad|>" * count)


@pytest.fixture(scope="module")
def server(tiny_model):
    with closing(ScriptedServer(tiny_model(SEEING))) as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_a_users_image_and_a_tools_reach_the_core_and_are_counted(server, route):
    talk = question(route, WIDE), *tool_turn(route, TALL)
    text, images = prompt_of(server, route, *talk)
    assert f"user\nSee?{with_tokens(12)}<|im_end|>" in text
    assert f"tool\n{with_tokens(10)}<|im_end|>" in text
    assert [(each.rows, each.columns) for each in images] == [(2, 6), (5, 2)]
    counter, key = {
        CHAT: ("/tokenize", "count"),
        MESSAGES: (f"{MESSAGES}/count_tokens", "input_tokens"),
        RESPONSES: (f"{RESPONSES}/input_tokens", "input_tokens"),
    }[route]
    assert server.post(counter, **body_of(route, *talk))[key] == len(server.ids(text))


def test_a_stored_response_and_a_computers_screenshot_keep_their_images(server):
    server.play("a")
    first = server.post(RESPONSES, **body_of(RESPONSES, question(RESPONSES, WIDE)))
    server.submitted()
    screenshot = {"type": "computer_screenshot", "image_url": data_url(TALL)}
    output = {"type": "computer_call_output", "call_id": "1", "output": screenshot}
    _, images = prompt_of(server, RESPONSES, output, previous_response_id=first["id"])
    assert [each.tokens for each in images] == [12, 10]


def test_truncation_drops_old_images_without_decoding_them(start, tiny_model):
    server = start(tiny_model(SEEING), context_length=512)
    talk = [question(RESPONSES, picture(160, 160, seed)) for seed in range(3)]
    _, images = prompt_of(server, RESPONSES, *talk, truncation="auto")
    assert len(images) == server.pixels.qsize() == 1


def test_the_image_token_in_a_text_is_only_text(server):
    quoted = {"role": "user", "content": f"The template writes {PLACEHOLDER}."}
    text, [image] = prompt_of(server, CHAT, quoted, question(CHAT, WIDE))
    assert text.count("<|image_pad|>") == 13 and image.start > len("The template writes See?")


@pytest.mark.parametrize("name", ["Qwen3.5-122B-A10B", "Qwen3.8-27B"])
@pytest.mark.parametrize("numbered", [False, True])
def test_the_prompt_is_that_of_qwens_template(start, tiny_model, shared_configs, name, numbered):
    from transformers.utils.chat_template_utils import render_jinja_template

    path = shared_configs / name / "chat_template.jinja"
    server = start(tiny_model(SEEING), chat_template=str(path))
    talk = [question(CHAT, WIDE, WIDE), *tool_turn(CHAT, WIDE)]
    talk[0]["content"].append({"type": "text", "text": " And this.\n"})
    text, _ = prompt_of(server, CHAT, *talk, chat_template_kwargs={"add_vision_id": numbered})
    talk[1]["tool_calls"][0]["function"]["arguments"] = {}
    [expected], _ = render_jinja_template(
        [talk], chat_template=path.read_text(), add_generation_prompt=True, add_vision_id=numbered
    )
    assert text == expected.replace(PLACEHOLDER, with_tokens(12))


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_image_is_refused_in_the_question_and_noted_elsewhere(server, route):
    field = "input[0]" if route == RESPONSES else "messages[0]"
    for bad, problem in (b"text", "not a PNG"), (file_of(WIDE)[:200], "truncated"):
        message = refusal(server, route, question(route, WIDE, bad))
        assert message.startswith(f"{field}.content[2]: this image") and problem in message
        text, images = prompt_of(server, route, question(route, WIDE, bad), *tool_turn(route, bad))
        assert text.count(NOTE) == text.count(problem) == 2 and len(images) == 1


def test_an_image_in_a_system_message_becomes_a_note(server):
    system = question(CHAT, WIDE) | {"role": "system"}
    text, images = prompt_of(server, CHAT, system, question(CHAT))
    assert NOTE in text and not images


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}, "video"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "audio"),
    ],
)
def test_video_and_audio_are_refused(server, part, kind):
    message = refusal(server, CHAT, {"role": "user", "content": [part]})
    assert f"this {kind} cannot be read, because it is neither text nor an image" in message
    response = server.http.post("/generate", json={"text": "a", f"{kind}_data": "AAAA"})
    assert response.status_code == 400 and "other than text and images" in response.text


def test_too_many_images_are_an_overflow(start, tiny_model):
    server = start(tiny_model(SEEING), limit_mm_data_per_request={"image": 1})
    assert server.http.get("/model_info").json()["has_image_understanding"]
    assert "too long: 2 images > 1 maximum" in refusal(server, CHAT, question(CHAT, WIDE, TALL))


def test_a_known_image_is_decoded_only_when_the_core_asks(start, tiny_model):
    server = start(tiny_model(SEEING))
    prompt_of(server, CHAT, question(CHAT, WIDE))
    assert server.pixels.get_nowait().pixels == WIDE.tobytes()
    server.steps = None
    body = {"text": PLACEHOLDER, "image_data": data_url(WIDE)}
    asking = threading.Thread(target=server.post, args=["/generate"], kwargs=body)
    asking.start()
    submit = server.submitted()
    assert server.pixels.empty()
    key = image_key(b"", *submit.sampling.images)
    server.tell(WantPixels(key, submit.request, 0), WantPixels(b"other", submit.request + 1, 0))
    answers = [server.pixels.get(timeout=PATIENCE) for _ in range(2)]
    assert {each.key: each.pixels for each in answers} == {key: WIDE.tobytes(), b"other": b""}
    server.send(submit, [1], "length")
    asking.join()


def test_other_requests_go_on_while_an_image_is_decoded(server, monkeypatch):
    """Its body is small enough to be read on the event loop."""
    began, release, decode = threading.Event(), threading.Event(), loader.decode

    def held(*given):
        began.set()
        assert release.wait(PATIENCE)
        return decode(*given)

    monkeypatch.setattr(loader, "decode", held)
    asking = threading.Thread(target=prompt_of, args=[server, CHAT, question(CHAT, picture(2, 2))])
    asking.start()
    assert began.wait(PATIENCE)
    assert prompt_of(server, CHAT, question(CHAT))[1] == ()
    release.set()
    asking.join()


class Host(ThreadingHTTPServer):
    """Serves `pages` on loopback. Each is a status, headers and a body."""

    def __init__(self):
        self.pages, self.asked, self.done = (
            {"/a.png": (200, {}, file_of(WIDE))},
            [],
            threading.Event(),
        )
        super().__init__(("127.0.0.1", 0), Page)
        self.name = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.name}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.done.set()
        self.shutdown()
        self.server_close()


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/stuck":
            self.server.done.wait()
            return
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *given):
        pass


@pytest.fixture
def hosts():
    with closing(Host()) as listed, closing(Host()) as other:
        yield listed, other


def test_no_url_is_fetched_by_default(server, hosts):
    message = refusal(server, CHAT, question(CHAT, f"{hosts[0].url}/a.png"))
    assert "started without --allowed-media-domains" in message and not hosts[0].asked


def test_only_listed_hosts_are_fetched_also_after_a_redirect(start, tiny_model, hosts, tmp_path):
    listed, other = hosts
    server = start(tiny_model(SEEING), allowed_media_domains=[listed.name])
    (file := tmp_path / "a.png").write_bytes(file_of(WIDE))
    leads = {
        "/near": "a.png",
        "/far": f"{other.url}/a.png",
        "/disk": file.as_uri(),
        "/loop": "loop",
    }
    listed.pages |= {path: (302, {"Location": to}, b"") for path, to in leads.items()}
    for route in ROUTES:
        url = f"{listed.url}/near"
        assert [each.tokens for each in prompt_of(server, route, question(route, url, url))[1]] == [
            12
        ] * 2
    assert listed.asked == ["/near", "/a.png"] * 3
    for url, problem in {
        f"{other.url}/a.png": "is on a host that --allowed-media-domains does not list",
        f"http://localhost:{listed.server_port}/a.png": "is on a host that",
        f"http://{listed.name}@{other.name}/a.png": "is on a host that",
        f"{listed.url}/far": "redirects to a host that",
        f"{listed.url}/disk": "redirects to a host that",
        f"{listed.url}/loop": "redirects more than 5 times",
        f"{listed.url}/none": "the status 404",
        "http://[": "malformed",
    }.items():
        assert problem in refusal(server, CHAT, question(CHAT, url)), url
    assert not other.asked


def test_a_download_is_limited_and_its_content_is_the_key(start, tiny_model, hosts, monkeypatch):
    host, server = hosts[0], start(tiny_model(SEEING), allowed_media_domains="127.0.0.1")
    asked = question(CHAT, f"{host.url}/a.png")
    [before] = prompt_of(server, CHAT, asked)[1]
    host.pages["/a.png"] = 200, {}, file_of(picture(48, 16, 9))
    assert prompt_of(server, CHAT, asked)[1][0].digest != before.digest
    host.pages["/big"] = 200, {"Content-Length": 2**30}, b""
    assert "over the limit" in refusal(server, CHAT, question(CHAT, f"{host.url}/big"))
    for limit, problem in ("MAX_FETCHED_BYTES", "in all"), ("MAX_FILE_BYTES", "over the limit"):
        monkeypatch.setattr(fetching, limit, 100)
        assert problem in refusal(server, CHAT, asked)
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.05)
    assert "took over" in refusal(server, CHAT, question(CHAT, f"{host.url}/stuck"))


@pytest.fixture(scope="module")
def served(tiny_model):
    flags = "--device", "cpu", "--dtype", "float32", "--enable-cache-report"
    with Served("--model-path", tiny_model(SEEING), *flags) as served:
        yield served


@pytest.mark.slow
def test_the_real_clients_get_transformers_answer(served, tiny_model):
    from tokenizers import Tokenizer

    folder, large = tiny_model(SEEING), picture(500, 300, 3)
    talks = {route: [question(route, large), *tool_turn(route, TALL)] for route in ROUTES}
    common = {"model": "any", "temperature": 0}
    chat = served.openai.chat.completions.create(
        messages=talks[CHAT],
        max_tokens=5,
        logprobs=True,
        logit_bias={str(TOKEN): -100},
        extra_body={"return_token_ids": True},
        **common,
    )
    [choice] = chat.choices
    turns = f"user\nSee?{PLACEHOLDER}", "assistant\n", f"tool\n{PLACEHOLDER}"
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = reference_logprobs(folder, ids, [large, TALL], choice.token_ids)
    found = [each.logprob for each in choice.logprobs.content]
    assert found == pytest.approx(expected[-len(found) :], abs=1e-3)
    assert chat.usage.prompt_tokens == len(expected) + 1 - len(found)

    asked = {"model": "any", "messages": talks[MESSAGES]}
    with served.anthropic.messages.stream(**asked, max_tokens=5, extra_body=common) as stream:
        message = stream.get_final_message()
    response = served.openai.responses.create(input=talks[RESPONSES], max_output_tokens=5, **common)
    assert message.content[0].text == response.output_text == choice.message.content
    counted = served.anthropic.messages.count_tokens(**asked).input_tokens
    assert counted == response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens == (counted - 1) // 64 * 64


@pytest.mark.slow
def test_a_decompression_bomb_gets_a_400_under_a_cap_on_memory(served):
    def post(*images):
        return served.http.post(CHAT, content=json.dumps(body_of(CHAT, question(CHAT, *images))))

    assert post(picture(300, 300, 8), picture(300, 300, 9)).status_code == 200  # starts the threads
    cap = psutil.Process(served.process.pid).memory_info().vms + (128 << 20)
    resource.prlimit(served.process.pid, resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
    for name, bomb in bombs().items():
        response = post(bomb)
        assert response.status_code == 400 and "67,108,864 pixels" in response.text, name
    assert post(WIDE).status_code == 200

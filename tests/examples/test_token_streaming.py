import json
import re
import signal
import subprocess

import pytest

from tests.support.examples import EXAMPLES, SECONDS_TO_START, client_command, run_client
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(SECONDS_TO_START + 120)
PATH = "/v2/models/distilgpt2/generate_stream"


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EXAMPLES / "token_streaming", seconds=SECONDS_TO_START)


@pytest.fixture(scope="module")
def greedy():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def generate(prompt, count):
        inputs = tokenizer(prompt, return_tensors="pt")
        whole = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        tokens = whole[0, inputs.input_ids.shape[1] :].tolist()
        return tokens, tokenizer.decode(tokens, skip_special_tokens=True)

    return generate


def events(server, **fields):
    parts = server.post(PATH, fields).content.split(b"\n\n")
    return [json.loads(part.removeprefix(b"data: ")) for part in parts if part]


def tokens_generated(server, limit):
    pattern = rf"generated (\d+) of at most {limit} tokens"
    return int(wait_until(lambda: re.search(pattern, server.log), "the generation to end")[1])


# Each of the second prompt's characters takes two tokens.
@pytest.mark.parametrize("prompt", ["The meaning of life is", "🙂🙂🙂🙂🙂🙂"])
def test_tokens_and_text_are_those_of_a_greedy_generation(server, greedy, prompt):
    found = events(server, PROMPT=prompt, MAX_TOKENS=8)
    tokens, text = [each["TOKEN"] for each in found], "".join(each["TEXT"] for each in found)
    assert (tokens, text) == greedy(prompt, 8)


def test_the_client_prints_the_continuation(server, greedy):
    printed = run_client(server, "Once upon", "--max-tokens=6")
    assert printed == f"Once upon{greedy('Once upon', 6)[1]}\n"


def test_ctrl_c_in_the_client_stops_the_generation(server):
    command = client_command(server, "1 2 3", "--max-tokens=1000")
    command = ["env", "--default-signal=INT", *command]  # a background job inherits SIG_IGN
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        assert client.stdout.read(7) == b"1 2 3 4"
        client.send_signal(signal.SIGINT)
        assert client.wait(60) == 0
    assert tokens_generated(server, 1000) < 1000


def test_hanging_up_stops_the_generation(server):
    with server.post(PATH, {"PROMPT": "1 2 3", "MAX_TOKENS": 999}, stream=True) as response:
        assert b"TOKEN" in next(response.iter_lines(1))
    assert tokens_generated(server, 999) < 999


def test_more_tokens_than_the_model_can_see_are_refused(server):
    assert "at most 1024" in server.post(PATH, {"PROMPT": "Hi", "MAX_TOKENS": 1024}).text


@runs("examples/token_streaming/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text, {": 500": ": 5"})
    assert printed.startswith("The meaning of life is") and printed.count("data: ") == 5

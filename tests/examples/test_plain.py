import importlib.util
import json
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.support.examples import EXAMPLES, SECONDS_TO_START
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell

pytestmark = pytest.mark.timeout(SECONDS_TO_START + 120)
PAGODA = Path(sysconfig.get_path("platlib"), "sklearn/datasets/images/china.jpg")
BUILDINGS = {"bell cote, bell cot", "castle", "monastery", "palace", "stupa, tope"}  # no pagoda


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EXAMPLES / "plain", seconds=SECONDS_TO_START)


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url("/v1"), api_key="unused", max_retries=0) as client:
        yield client


@runs("examples/plain/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text, {"PHOTOGRAPH.jpg": PAGODA})
    (best, _, _), _ = json.JSONDecoder().raw_decode(printed)
    assert best["label"] in BUILDINGS and "Paris" in printed
    assert float(printed.rpartition("similarity: ")[2]) > 0.7


def test_embeddings_are_those_of_the_library(client):
    from sentence_transformers import SentenceTransformer

    texts = ["The cat sleeps.", "", "Größe – 東京 🙂"]
    library = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    answer = client.embeddings.create(model="minilm", input=texts)
    np.testing.assert_allclose([x.embedding for x in answer.data], library.encode(texts), atol=1e-5)
    assert answer.usage.total_tokens == sum(map(len, library.tokenizer(texts)["input_ids"]))


def test_concurrent_chats_get_their_own_answers_and_counts(client):
    def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        return client.chat.completions.create(
            model="smollm", messages=messages, max_tokens=7, temperature=0
        )

    with ThreadPoolExecutor(2) as threads:
        italy, japan = threads.map(ask, ["Italy", "Japan"])
    assert (
        "Rome" in italy.choices[0].message.content and "Tokyo" in japan.choices[0].message.content
    )
    assert (italy.choices[0].finish_reason, italy.usage.completion_tokens) == ("length", 7)


def test_conversations_that_join_and_leave_share_steps_and_say_what_each_would_alone():
    """On a tiny network of the same kind, whose random weights make any fault in the cache show."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    spec = importlib.util.spec_from_file_location("smollm", EXAMPLES / "plain/smollm/model.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    config = LlamaConfig(num_attention_heads=2, initializer_range=0.5, eos_token_id=None, **sizes)
    network, rows = LlamaForCausalLM(config).double().eval(), []
    model = object.__new__(example.Model)
    asked = [([5, 6, 7], 8), ([9, 8, 7, 6, 5, 4, 3, 2], 3), ([4], 6)]
    conversations = [example.Conversation(*each, 0, None) for each in asked]
    model.waiting, batch = example.deque(conversations), example.Batch(network, end_token=-1)
    hook = network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    while model.waiting or batch.rows:
        model.advance(batch)
    hook.remove()
    assert max(rows) == 3
    for each in conversations:
        prompt = torch.tensor([each.prompt])
        alone = network.generate(prompt, max_new_tokens=each.max_tokens, do_sample=False)
        assert each.answer == alone[0, len(each.prompt) :].tolist()

"""OpenAI's API, with its own client and with LangChain."""

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.plain import AREA, plain
from tests.support.waiting import wait_until

PARROT = plain("""
    def chat(messages: list[dict], max_tokens: int = 4, stop: list[str] = ()) -> Iterator[str]:
        try:
            for word in messages[-1]["content"].split()[:max_tokens]:
                if word in stop:
                    return
                if word == "fail":
                    raise RuntimeError("out of words")
                while word == "forever":
                    yield "more "
                yield f"{word} "
        finally:
            mark("closed", messages[-1]["content"])
""")
AGENT = plain("""
    async def chat(messages, n: int = 1, tools: list[dict] | None = None, **options):
        await asyncio.sleep(0)
        for index in range(n):
            if tools:
                function = {"name": tools[0]["function"]["name"], "arguments": "{}"}
                yield {"index": index, "tool_calls": [{"function": function}]}
            else:
                yield {"index": index, "content": json.dumps([index, options])}
        yield {"usage": {"prompt_tokens": 7, "completion_tokens": np.int64(3)}}

    def complete(prompt: str) -> str | dict:
        return {"text": "x"} if prompt == "wrong" else {"content": prompt.upper(), "usage": ONE}

    ONE = {"prompt_tokens": 1, "completion_tokens": 1}
""")
SEARCH = plain("""
    class Model:
        max_batch_size = 2

        def embed(self, texts: list[str], dimensions: int = 3) -> dict:
            vectors = [[len(text), 0.1, -1][:dimensions] for text in texts]
            return {"embeddings": vectors, "tokens": [len(text.split()) for text in texts]}

        def rerank(self, query: str, documents: list[str]) -> list[float]:
            return [each.count(query) / 10 for each in documents]
""")
BARE = plain("def embed(texts):\n    return np.ones((len(texts), 400))")
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {"parrot": PARROT, "agent": AGENT, "search": SEARCH, "bare": BARE, "area": AREA}
    )


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url("/v1"), api_key="unused", max_retries=0) as client:
        yield client


def chat(client, text, model="parrot", **options):
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def valid(kind, answer):
    """The client builds its objects without checking them."""
    return kind.model_validate(answer.to_dict())


def test_models_are_listed(client):
    names = [valid(Model, each).id for each in client.models.list()]
    assert names == ["agent", "area", "bare", "parrot", "search"]
    assert client.models.retrieve("parrot").id == "parrot"


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_come_in_order_with_the_models_own_count(client, encoding):
    texts = ["a b c", "", "dd", "e f", "東京"]
    answer = client.embeddings.create(model="search", input=texts, **encoding)
    vectors = np.float32([each.embedding for each in valid(CreateEmbeddingResponse, answer).data])
    assert np.array_equal(vectors, np.float32([[len(text), 0.1, -1] for text in texts]))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (7, 7)
    short = client.embeddings.create(model="search", input="abc", dimensions=1, **encoding)
    assert short.data[0].embedding == [3]
    many = client.embeddings.create(model="bare", input=["x"] * 700, **encoding)
    assert (many.usage, many.data[699].index, many.data[699].embedding) == (None, 699, [1] * 400)


def test_documents_are_ranked_in_coheres_form(server):
    request = {"model": "search", "query": "a", "documents": ["b", {"text": "aaa"}, "a", "aa"]}
    answer = server.post("/v1/rerank", request | {"top_n": 2}).json()
    assert "usage" not in answer and answer["results"] == [
        {"index": 1, "relevance_score": 0.3, "document": {"text": "aaa"}},
        {"index": 3, "relevance_score": 0.2, "document": {"text": "aa"}},
    ]
    results = server.post("/v2/rerank", request | {"return_documents": False}).json()["results"]
    assert len(results) == 4 and results[-1] == {"index": 0, "relevance_score": 0}


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 9}, "a b c d e ", "stop"),
        ({}, "a b c d ", "length"),
        ({"max_completion_tokens": 2, "max_tokens": None}, "a b ", "length"),
        ({"stop": "c", "n": 1, "logprobs": False, "tools": []}, "a b ", "stop"),
    ],
)
def test_a_chat_is_answered_whole_or_streamed_and_no_usage_is_invented(
    client, options, text, reason
):
    answer = valid(ChatCompletion, chat(client, [{"type": "text", "text": "a b c d e"}], **options))
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.usage) == (text, reason, None)
    stream = chat(
        client, "a b c d e", stream=True, stream_options={"include_usage": True}, **options
    )
    chunks = [valid(ChatCompletionChunk, each).choices[0] for each in stream]
    assert "".join(each.delta.content or "" for each in chunks) == text
    assert chunks[0].delta.role == "assistant"
    assert [each.finish_reason for each in chunks] == [None] * (len(chunks) - 1) + [reason]


def test_a_model_gets_the_options_that_it_takes_and_reports_its_tokens(client):
    answer = valid(ChatCompletion, chat(client, "x", "agent", n=2, temperature=0.5))
    texts = [each.message.content for each in answer.choices]
    assert texts == ['[0, {"temperature": 0.5}]', '[1, {"temperature": 0.5}]']
    assert answer.usage.to_dict() == {
        "prompt_tokens": 7,
        "completion_tokens": 3,
        "total_tokens": 10,
    }
    assert chat(client, "x", "agent", max_tokens=3).choices[0].finish_reason == "length"
    *_, last = chat(client, "x", "agent", stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], 10)


def test_a_model_that_names_tools_can_call_them(client):
    (choice,) = valid(ChatCompletion, chat(client, "x", "agent", tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == (
        "tool_calls",
        "look",
    )
    first, _ = chat(client, "x", "agent", tools=TOOLS, stream=True)
    assert valid(ChatCompletionChunk, first).choices[0].delta.tool_calls[0].function.name == "look"


def test_a_sampling_option_that_is_not_taken_is_logged_once(server, client):
    for options in {"top_p": 0.5}, {"top_p": 0.6}, {"seed": 1}:
        assert chat(client, "a", **options).choices[0].message.content == "a "
    server.wait_for_log("the option 'seed' is ignored")
    assert server.log.count("the option 'top_p' is ignored") == 1


@pytest.mark.parametrize(
    "option",
    [{"tools": TOOLS}, {"response_format": {"type": "json_object"}}, {"n": 2}, {"logprobs": True}],
)
def test_an_option_that_changes_the_answers_form_is_refused_by_name(client, option):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, "a", **option)
    assert (caught.value.param, caught.value.code) == (*option, "unsupported_parameter")


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "words"),
    [
        ("embeddings", {"input": "a"}, 400, "model", "'model'"),
        ("embeddings", {"model": "serch", "input": "a"}, 404, "model", "Did you mean 'search'?"),
        ("embeddings", {"model": "area", "input": "a"}, 400, "model", "no function embed()"),
        ("embeddings", {"model": "bare", "input": []}, 400, "input", "not 0"),
        ("embeddings", {"model": "bare", "input": [[1]]}, 400, "input", "check_embedding_ctx"),
        ("embeddings", {"model": "bare", "input": "a", "dimensions": 2}, 400, "dimensions", "no"),
        ("embeddings", {"model": "search", "input": "a", "dimensions": "x"}, 400, None, "'dimen"),
        ("chat/completions", {"model": "parrot", "messages": [{}]}, 400, "messages[0]", "'role'"),
        (
            "completions",
            {"model": "parrot", "prompt": "a", "max_tokens": 0},
            400,
            "max_tokens",
            "1",
        ),
        (
            "completions",
            {"model": "parrot", "prompt": "a", "stop": 1, "stream": True},
            400,
            None,
            "'stop'",
        ),
        ("completions", {"model": "agent", "prompt": "wrong"}, 500, None, "the key 'text'"),
        ("rerank", {"model": "search", "documents": ["a"]}, 400, "query", "missing"),
        ("responses", {}, 404, None, "Not Found"),
    ],
)
def test_errors_have_openais_form(server, path, body, status, param, words):
    answer = server.post(f"/v1/{path}", body)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (status, param) and words in error["message"]
    assert error["type"] == ("server_error" if status == 500 else "invalid_request_error")


def test_a_failure_within_a_stream_reaches_the_client(client):
    stream = chat(client, "a fail", stream=True)
    assert next(stream).choices[0].delta.content == "a "
    with pytest.raises(openai.APIError, match="RuntimeError: out of words"):
        next(stream)


def test_a_client_that_hangs_up_stops_the_generator(server, client):
    with chat(client, "forever", stream=True) as stream:
        next(stream)
    wait_until(lambda: "forever" in server.marks("closed"), "the generator to be closed")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_prompts_are_completed_by_complete_or_else_by_chat(client):
    answer = valid(Completion, client.completions.create(model="agent", prompt=["a", "b"]))
    assert [(each.index, each.text) for each in answer.choices] == [(0, "A"), (1, "B")]
    assert answer.usage.total_tokens == 4
    stream = client.completions.create(model="parrot", prompt=["a b", "c"], stream=True)
    pieces = [(x.index, x.text, x.finish_reason) for each in stream for x in each.choices]
    assert pieces == [
        (0, "a ", None),
        (0, "b ", None),
        (0, "", "stop"),
        (1, "c ", None),
        (1, "", "stop"),
    ]


def test_a_chat_model_streams_to_tritons_clients_too(server):
    answer = server.post("/v2/models/parrot/generate_stream", {"messages": '[{"content": "a b"}]'})
    assert [line.partition('"text":')[2] for line in answer.text.split("\n\n")] == [
        '"a "}',
        '"b "}',
        "",
    ]


def test_langchain_chats_and_embeds(server):
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

    where = {"base_url": server.url("/v1"), "api_key": "unused"}
    parrot = ChatOpenAI(model="parrot", max_tokens=2, **where)
    assert (
        parrot.invoke("a b c").content
        == "".join(x.content for x in parrot.stream("a b c"))
        == "a b "
    )
    assert ChatOpenAI(model="agent", **where).invoke("x").usage_metadata["total_tokens"] == 10
    assert OpenAI(model="agent", **where).batch(["a", "b"]) == ["A", "B"]
    search = OpenAIEmbeddings(model="search", check_embedding_ctx_length=False, **where)
    assert [vector[0] for vector in search.embed_documents(["a", "bb", "ccc"])] == [1, 2, 3]

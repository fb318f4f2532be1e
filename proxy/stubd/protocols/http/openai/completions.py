"""`POST /v1/chat/completions` and `/v1/completions`, which call a model's `chat` or `complete`."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.request import Response
from stubd.protocols.http.answers import EVENTS, JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.control import Document
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.openai.call import (
    Call,
    OpenAiRequest,
    Shaping,
    arguments_input,
    member,
    with_call,
)
from stubd.protocols.http.openai.choices import Choice
from stubd.protocols.http.openai.errors import FieldError, openai_error
from stubd_shm.codes import Code

_SHAPING: Shaping = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
_MOST_CHOICES = 128  # for one prompt, as at OpenAI


def chat_completions(connection: HttpConnection, head: Head, body: Body) -> None:
    with_call(connection, head, body, _start_chat, "chat")


def completions(connection: HttpConnection, head: Head, body: Body) -> None:
    with_call(connection, head, body, _start_completion, "complete", "chat")


def _start_chat(connection: HttpConnection, head: Head, call: Call) -> None:
    messages = _checked_messages(call.take("messages", list))
    _Answer(connection, head, call, [messages], is_chat=True).ask_next()


def _start_completion(connection: HttpConnection, head: Head, call: Call) -> None:
    prompts: list[Any] = call.take_texts("prompt")
    if call.method.name == "chat":
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
    _Answer(connection, head, call, prompts, is_chat=False).ask_next()


def _checked_messages(messages: list[Any]) -> list[Document]:
    """Content that is a list of text parts becomes one string, as chat templates expect."""
    if not messages:
        raise FieldError("messages", "'messages' must have at least one message")
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        if type(message) is not dict or type(message.get("role")) is not str:
            raise FieldError(place, f"'{place}' must be an object with a 'role'", "invalid_type")
        content = message.get("content")
        if type(content) is list and all(_is_text_part(part) for part in content):
            message["content"] = "\n".join(part["text"] for part in content)
        elif type(content) not in (str, list) and (content or message["role"] != "assistant"):
            raise FieldError(
                f"{place}.content", f"'{place}' needs a string or a list as its 'content'"
            )
    return messages


def _is_text_part(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "text" and type(part.get("text")) is str


class _Answer:
    """The answer to one HTTP request. Each of its prompts goes to the model in turn."""

    def __init__(
        self,
        connection: HttpConnection,
        head: Head,
        call: Call,
        prompts: list[Any],
        *,
        is_chat: bool,
    ) -> None:
        self._connection, self._head, self._call, self._is_chat = connection, head, call, is_chat
        self._streams = call.take("stream", bool, False)
        stream_options = call.take("stream_options", dict, {})
        self._streams_usage = self._streams and stream_options.get("include_usage") is True
        self._options = _options_of(call)
        self._count = member(dict(self._options), "n", int, 1)  # of choices for each prompt
        if not 1 <= self._count <= _MOST_CHOICES:
            raise FieldError("n", f"'n' must be between 1 and {_MOST_CHOICES}")
        default = call.method.parameters.get("max_tokens", {}).get("default")
        self._max_tokens = self._options.get("max_tokens", default)
        chat_kind = "chat.completion.chunk" if self._streams else "chat.completion"
        self._members = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": call.model,
        }
        self._prompts = deque(prompts)
        self._has_begun = False
        self._finished: list[Document] = []
        self._usages: list[Document | None] = []  # by prompt; None unless the model reports it
        self._choices: list[Choice] = []  # of the prompt that is under way

    def ask_next(self) -> None:
        first = len(self._usages) * self._count
        self._choices = [
            Choice(first + index, is_chat=self._is_chat, keeps_text=not self._streams)
            for index in range(self._count)
        ]
        self._usages.append(None)
        request = _Generation(self._connection, self._head, self._call)
        name = next(iter(self._call.method.parameters))
        request.answer = self
        request.inputs = [arguments_input(self._options | {name: self._prompts.popleft()})]
        request.send_on()

    def add(self, text: Body) -> None:
        """Takes one piece from the model, whose form the stub has checked."""
        if not self._streams:
            self._connection.charge(len(text))
        piece = orjson.loads(text)
        piece = {"content": piece} if type(piece) is str else piece
        self._usages[-1] = piece.get("usage") or self._usages[-1]
        if not 0 <= (index := piece.get("index") or 0) < self._count:
            message = f"the model gave a choice with the index {index}, but 'n' is {self._count}"
            raise ServingError(message, Code.INTERNAL)
        if (chunk := self._choices[index].add(piece)) and self._streams:
            self._send_chunk([chunk])

    def finish_prompt(self) -> None:
        for choice in self._choices:
            if self._streams:
                self._send_chunk([choice.last_chunk(is_at_limit=self._is_at_limit(choice))])
            else:
                self._finished.append(choice.whole(is_at_limit=self._is_at_limit(choice)))
        if self._prompts:
            self._connection.frontend.slicer.defer(self._go_on)
            return
        usage = self._usage()
        if not self._streams:
            answer = (
                self._members | {"choices": self._finished} | ({"usage": usage} if usage else {})
            )
            self._connection.reply(200, JSON, orjson.dumps(answer))
            return
        if self._streams_usage and usage:
            self._send_chunk([], usage)
        self._send_event(b"[DONE]")
        self._connection.end_stream()

    def fail(self, error: ServingError) -> None:
        if self._has_begun:
            self._send_event(openai_error(error))
            self._connection.end_stream()
        else:
            self._connection.reply_error(error)

    def _go_on(self) -> None:
        try:
            if not self._connection.is_lost:
                self.ask_next()
        except Exception as error:
            self.fail(as_serving_error(error))

    def _is_at_limit(self, choice: Choice) -> bool:
        """Without the model's count, as many pieces as `max_tokens` are taken for its tokens."""
        if type(self._max_tokens) is not int:
            return False
        if (usage := self._usages[-1]) and self._count == 1:
            return bool(usage["completion_tokens"] >= self._max_tokens)
        return self._call.method.streams and choice.pieces == self._max_tokens

    def _usage(self) -> Document | None:
        reported = list(filter(None, self._usages))
        if len(reported) < len(self._usages):
            return None
        keys = "prompt_tokens", "completion_tokens"
        sums = {key: sum(each[key] for each in reported) for key in keys}
        details = reported[0] if len(reported) == 1 else {}
        return details | sums | {"total_tokens": sum(sums.values())}

    def _send_chunk(self, choices: list[Document], usage: Document | None = None) -> None:
        chunk = self._members | {"choices": choices}
        self._send_event(orjson.dumps(chunk | {"usage": usage} if self._streams_usage else chunk))

    def _send_event(self, data: bytes) -> None:
        if not self._has_begun:  # not before now, so that a refusal can have its own status
            self._has_begun = True
            self._connection.begin_stream(200, EVENTS)
        self._connection.stream(b"data: %b\n\n" % data)


def _options_of(call: Call) -> Document:
    members = call.members
    for name in "max_tokens", "max_completion_tokens":  # the second is the newer name, and wins
        if name in members:
            members["max_tokens"] = most = call.take(name, int)
            if most < 1:
                raise FieldError(name, f"'{name}' must be at least 1")
    if type(members.get("stop")) is str and call.method.takes_list("stop"):
        members["stop"] = [members["stop"]]
    takes_tools = "tools" in call.method.parameters
    if (
        takes_tools
        and members.get("tool_choice") == "none"
        and not call.method.takes("tool_choice")
    ):
        members.pop("tools", None)
    return call.options(_SHAPING)


class _Generation(OpenAiRequest):
    __slots__ = ("answer",)
    answer: _Answer

    def deliver(self, response: Response) -> None:
        try:
            if response.error is not None:
                raise response.error
            if response.outputs:
                self.answer.add(response.outputs[0][3])
            if response.final:
                self.answer.finish_prompt()
        except Exception as error:
            if response.final:
                self.answer.fail(as_serving_error(error))
            else:
                self.cancel(as_serving_error(error))

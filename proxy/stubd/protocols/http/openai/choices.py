"""Gathers what a model's `chat` or `complete` gives into OpenAI's choices. No I/O."""

from __future__ import annotations

import os
from typing import Any

from stubd.protocols.http.control import Document

_TEXTS = ("content", "reasoning_content", "refusal")


class Choice:
    """One answer to a conversation or a prompt."""

    def __init__(self, index: int, *, is_chat: bool, keeps_text: bool) -> None:
        self._index = index
        self._is_chat = is_chat
        self._keeps_text = keeps_text
        self._has_begun = False
        self._texts: dict[str, list[str]] = {}
        self._tool_calls: list[Document] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._finish_reason: str | None = None
        self.pieces = 0  # of content

    def add(self, piece: Document) -> Document | None:
        """Takes one piece from the model. Returns its chunk for a stream, if it has one."""
        delta: Document = {key: piece[key] for key in _TEXTS if piece.get(key)}
        self.pieces += "content" in delta
        self._finish_reason = piece.get("finish_reason") or self._finish_reason
        logprobs = piece.get("logprobs")
        if self._keeps_text:
            for key, text in delta.items():
                self._texts.setdefault(key, []).append(text)
            for key, values in (logprobs or {}).items():
                self._logprobs.setdefault(key, []).extend(values or ())
        for call in piece.get("tool_calls") or ():
            whole = {"id": f"call_{os.urandom(12).hex()}", "type": "function"} | call
            delta.setdefault("tool_calls", []).append(whole | {"index": len(self._tool_calls)})
            self._tool_calls.append(whole)
        return self._chunk(delta, logprobs, None) if delta or logprobs else None

    def last_chunk(self, *, is_at_limit: bool) -> Document:
        return self._chunk({}, None, self._reason(is_at_limit))

    def whole(self, *, is_at_limit: bool) -> Document:
        texts = {key: "".join(parts) for key, parts in self._texts.items()}
        message = {"role": "assistant", "content": "", "refusal": None}
        if self._tool_calls or "refusal" in texts:
            message["content"] = None
        calls = {"tool_calls": self._tool_calls} if self._tool_calls else {}
        body = "message", message | texts | calls
        return self._choice(*body, self._logprobs or None, self._reason(is_at_limit))

    def _reason(self, is_at_limit: bool) -> str:
        usual = "tool_calls" if self._tool_calls else "length" if is_at_limit else "stop"
        return self._finish_reason or usual

    def _chunk(self, delta: Document, logprobs: Document | None, reason: str | None) -> Document:
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant", "content": ""} | delta
        return self._choice("delta", delta, logprobs, reason)

    def _choice(
        self, key: str, message: Document, logprobs: Document | None, reason: str | None
    ) -> Document:
        body = {key: message} if self._is_chat else {"text": message.get("content") or ""}
        return {"index": self._index, **body, "logprobs": logprobs, "finish_reason": reason}

"""A chat model whose conversations share each decoding step, and join and leave between steps."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import BaseModel, Field
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_CONVERSATIONS = 16  # in one step; others wait
MOST_TOKENS = 2048  # of a prompt and its answer. The cache takes 45 KB for each.


class Message(BaseModel):
    role: str
    content: str


@dataclass
class Conversation:
    prompt: list[int]
    max_tokens: int
    temperature: float
    random: torch.Generator
    answer: list[int] = field(default_factory=list)
    news: asyncio.Queue = field(default_factory=asyncio.Queue)  # each token, or an exception
    is_over: bool = False

    def extend(self, logits, end_token):
        if self.temperature < 1e-4:
            token = int(logits.argmax())
        else:
            chances = (logits.float().cpu() / self.temperature).softmax(0)
            token = int(torch.multinomial(chances, 1, generator=self.random))
        self.answer.append(token)
        self.is_over = token == end_token or len(self.answer) == self.max_tokens
        self.news.put_nowait(token)


class Batch:
    """The conversations under way. Their cached keys and values are padded on the left."""

    def __init__(self, network, end_token):
        self.network, self.end_token = network, end_token
        self.rows, self.cache, self.mask = [], None, None

    def add(self, conversation):
        """Reads the prompt by itself, and joins its cache to that of the others."""
        tokens = torch.tensor([conversation.prompt], device=self.network.device)
        others, self.rows = self.rows, [*self.rows, conversation]
        output = self.network(tokens, use_cache=True, logits_to_keep=1)
        conversation.extend(output.logits[0, -1], self.end_token)
        if not others:
            self.cache, self.mask = output.past_key_values, torch.ones_like(tokens)
            return
        width = max(self.mask.shape[1], tokens.shape[1])

        def joined(*parts):
            return torch.cat([pad(each, (0, 0, width - each.shape[-2], 0)) for each in parts])

        for ours, new in zip(self.cache.layers, output.past_key_values.layers, strict=True):
            ours.keys, ours.values = joined(ours.keys, new.keys), joined(ours.values, new.values)
        self.mask = joined(self.mask[..., None], torch.ones_like(tokens)[..., None])[..., 0]

    def drop_finished(self):
        kept = [index for index, each in enumerate(self.rows) if not each.is_over]
        if kept and len(kept) < len(self.rows):
            width = int(self.mask[kept].sum(1).max())
            self.mask = self.mask[kept, -width:]
            for layer in self.cache.layers:
                layer.keys, layer.values = (
                    layer.keys[kept, :, -width:],
                    layer.values[kept, :, -width:],
                )
        self.rows = [self.rows[index] for index in kept]

    def step(self):
        """Gives every conversation its next token, in one pass through the network."""
        tokens = torch.tensor([each.answer[-1:] for each in self.rows], device=self.network.device)
        positions, self.mask = self.mask.sum(1, keepdim=True), pad(self.mask, (0, 1), value=1)
        output = self.network(
            tokens, attention_mask=self.mask, position_ids=positions, past_key_values=self.cache
        )
        for conversation, logits in zip(self.rows, output.logits[:, -1], strict=True):
            conversation.extend(logits, self.end_token)


class Model:
    def __init__(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.network = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
        self.waiting = deque()
        self.decoding = None

    async def chat(
        self,
        messages: list[Message],
        max_tokens: Annotated[int, Field(ge=1)] = 256,
        temperature: Annotated[float, Field(ge=0, le=2)] = 0.2,
        seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None,
    ) -> AsyncIterator[str | dict]:
        """Answers a conversation."""
        prompt = self.tokenizer.apply_chat_template(
            [each.model_dump() for each in messages], add_generation_prompt=True
        )["input_ids"]
        if (room := MOST_TOKENS - len(prompt)) < 1:
            raise ValueError(
                f"messages has {len(prompt)} tokens, and must have under {MOST_TOKENS}"
            )
        random, max_tokens = torch.Generator(), min(max_tokens, room)
        random.manual_seed(random.seed() if seed is None else seed)
        self.waiting.append(conversation := Conversation(prompt, max_tokens, temperature, random))
        if self.decoding is None or self.decoding.done():
            self.decoding = asyncio.create_task(self.decode())

        tokens, sent, has_ended = [], 0, False
        try:
            while not has_ended and len(tokens) < max_tokens:
                if isinstance(token := await conversation.news.get(), Exception):
                    raise RuntimeError("a decoding step failed") from token
                tokens.append(token)
                has_ended = token == self.tokenizer.eos_token_id
                # A token may hold only part of a character.
                text = self.tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
                yield text[sent:]
                sent = len(text)
        finally:
            conversation.is_over = True  # also when the client has hung up
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        yield {"finish_reason": "stop" if has_ended else "length", "usage": usage}

    async def decode(self):
        batch = Batch(self.network, self.tokenizer.eos_token_id)
        while self.waiting or batch.rows:
            try:
                self.advance(batch)
            except Exception as error:
                for conversation in batch.rows:
                    conversation.news.put_nowait(error)
                batch.rows = []
            await asyncio.sleep(0.001)  # for tokens to go out, and new requests to come in

    @torch.inference_mode()
    def advance(self, batch):
        if self.waiting and len(batch.rows) < MOST_CONVERSATIONS:
            batch.add(self.waiting.popleft())
        batch.drop_finished()
        if batch.rows:
            batch.step()
            batch.drop_finished()

"""Streams the answer to a question, and says how close in meaning the two are."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()

client = OpenAI(base_url=arguments.base_url, api_key="unused")
messages, answer = [{"role": "user", "content": arguments.question}], ""
for chunk in client.chat.completions.create(
    model="smollm", messages=messages, temperature=0, stream=True
):
    answer += (text := chunk.choices[0].delta.content or "")
    print(text, end="", flush=True)

one, other = client.embeddings.create(model="minilm", input=[arguments.question, answer]).data
cosine = sum(x * y for x, y in zip(one.embedding, other.embedding, strict=True))
print(f"\nsimilarity: {cosine:.2f}")

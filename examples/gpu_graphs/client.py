"""Ranks texts by how close they are in meaning to a query."""

import argparse

import numpy as np
import tritonclient.grpc as triton
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query")
parser.add_argument("texts", nargs="+")
parser.add_argument("--url", default="127.0.0.1:8001", help="the server's gRPC address")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
tokenizer.enable_truncation(128)
tokenizer.enable_padding(length=128)
rows = np.int64([each.ids for each in tokenizer.encode_batch([arguments.query, *arguments.texts])])
tokens = triton.InferInput("TOKENS", rows.shape, "INT64").set_data_from_numpy(rows)
with triton.InferenceServerClient(arguments.url) as client:
    query, *vectors = client.infer("minilm", [tokens]).as_numpy("EMBEDDING")

for score, text in sorted(zip(np.dot(vectors, query), arguments.texts, strict=True), reverse=True):
    print(f"{score:6.3f}  {text}")

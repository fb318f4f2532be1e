import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Model:
    def __init__(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.network = AutoModel.from_pretrained(NAME).to(device)

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> dict:
        """Turns the first 256 word pieces of each text into a vector of length 1."""
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
        ).to(self.network.device)
        sums = (self.network(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        vectors = torch.nn.functional.normalize(sums)
        return {"embeddings": vectors, "tokens": batch.attention_mask.sum(1)}

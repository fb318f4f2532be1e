"""OpenAI's API, and Cohere's for reranking, over the functions of plain models."""

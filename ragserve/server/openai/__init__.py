"""OpenAI's protocol: chat completions, models and embeddings."""

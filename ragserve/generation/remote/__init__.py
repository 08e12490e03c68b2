"""Generation on another OpenAI-compatible server."""

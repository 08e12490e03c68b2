"""Scores retrieval and answers against a data set, and replays load against a pipeline or a server."""

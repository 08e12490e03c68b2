"""Extractive compression: judges texts against a question, and keeps the sentences that it needs."""

from ragserve.compression.compressor import Compressor, CountTokens, kept_text, whole, with_kept
from ragserve.compression.scorer import Scorer, load_scorer

__all__ = ["Compressor", "CountTokens", "Scorer", "kept_text", "load_scorer", "whole", "with_kept"]

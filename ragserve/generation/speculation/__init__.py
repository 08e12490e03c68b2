"""Guesses the next tokens, so that one pass can give several."""

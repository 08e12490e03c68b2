"""What is stored: passages, their vectors and keywords, and their one writer. docs/index.md describes the format."""

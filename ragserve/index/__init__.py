"""What is stored: passages, their vectors and keywords, and their one writer. docs/index.md describes the format."""

from ragserve.index.openmp import share_runtime

share_runtime()  # Before any module imports FAISS.

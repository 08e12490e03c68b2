"""Files to passages, by `passages.read_passages`. It imports nothing, since each child process would pay for that."""

"""What the tests and the benchmarks share: stand-ins for models, servers in child processes, and injected faults."""

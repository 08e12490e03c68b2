"""The HTTP server. `lifecycle.py` runs it, and `app.py` lists its routes."""

"""ragserve's own routes. A new one is a handler here, and a row of the table in `server/app.py`."""

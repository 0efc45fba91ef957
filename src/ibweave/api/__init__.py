"""The HTTP API, its client, and the live page.

`server` binds the sockets and starts a thread, which serves the handlers in `routes` at the paths in `endpoints`.
Read requests use the latest snapshot; changes run in the SM's event loop. `client` and `socket_path` import neither
the web stack nor anything else that would slow the start of a CLI command.
"""

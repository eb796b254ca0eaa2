"""The service: the HTTP API, the store and the job lifecycle."""

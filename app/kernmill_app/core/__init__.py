"""Settings, errors, logging, threads and subprocesses, which every layer of the service uses."""

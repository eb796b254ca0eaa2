"""The worker's child process, which runs the task of each job."""

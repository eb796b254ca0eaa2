"""Claims jobs, runs them in a long-lived child process, and stores their results."""

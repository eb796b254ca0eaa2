"""Job submission, state transitions, dispatch and recovery."""

"""Benchmarks of every feature through every interface, each compared with a peer."""

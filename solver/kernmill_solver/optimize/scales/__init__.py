"""Learns a scale for each column of each kernel, by maximizing the marginal likelihood."""

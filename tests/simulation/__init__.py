"""A simulation of two workers, a sender and an operator, who share a store over a bad network.

The library's own code runs in every process, on virtual time and with greenlets for threads.
Hypothesis chooses the features and the moves. See "The simulation" in docs/development.md.
"""

"""A simulation of two workers, a sender and an operator, who share a store over a bad network.

The library's own code runs in every process, on virtual time and with greenlets for threads.
Hypothesis chooses the features and the moves. To search for longer than the tests do, run:

    python -m tests.simulation --minutes 10 --seed 1

That prints how often each move and check fired, and the shortest run that broke each rule. Add
``--shrink PATTERN`` to stop at the first violation that matches, and make its run minimal. With
``--store sqlite`` the store is real, and keeps its own time, so that no lease lapses.
"""

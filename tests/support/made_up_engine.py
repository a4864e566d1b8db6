"""An engine for the benchmarks' races, whose times count its turns. It prints its process's id."""

import itertools
import os
import time


def start(kind):
    print(os.getpid(), flush=True)
    time.sleep(600 * (kind == "late"))
    assert kind != "fails to start"
    turns = itertools.count(1)

    def measure(name):
        if kind == f"dies at {name}":
            os._exit(1)
        assert kind != f"fails at {name}"
        return next(turns)

    return measure

"""Waiting for another process. The patience only bounds a hang; nothing is judged by how long it took."""

import time

PATIENCE = 900


def wait_until(condition, explain=lambda: ""):
    until = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < until, f"gave up waiting\n{explain()}"
        time.sleep(0.2)
    return result

"""Locks that survive a fork. One that another thread held at that moment would stay held in the child for ever."""

import os
import sys
import threading


def fork_safe_lock() -> threading.Lock:
    """A fork waits until it is free. It lasts as long as the process, so it suits a module, not an object."""
    lock = threading.Lock()
    if sys.platform != "win32":
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock

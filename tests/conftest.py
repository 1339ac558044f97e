import os
import shutil
import signal
import tempfile


def pytest_configure(config):
    """A run starts with an empty disk cache of its own, which its workers and subprocesses share."""
    # A shell's background jobs inherit SIGINT ignored, and would pass that on to the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):
        folder = os.environ["NEXTOKEN_CACHE"] = tempfile.mkdtemp(prefix="nextoken-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))

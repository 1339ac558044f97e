import os
import shutil
import tempfile


def pytest_configure(config):
    """A run starts with an empty disk cache of its own, which its workers and subprocesses share."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["NEXTOKEN_CACHE"] = tempfile.mkdtemp(prefix="nextoken-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))

"""On the CPU, this folder's one test runs the others on the stand-in, in a process of their own."""

from test import devices


def pytest_ignore_collect(collection_path):
    is_launcher = collection_path.name == "test_standin.py"
    return is_launcher != (devices.chosen.name == "cpu") or None

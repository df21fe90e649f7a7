"""The child process in which PyTorch runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from serving import eventually

from freshfeed.errors import FreshfeedError
from freshfeed.training.torch_process import call_in_child


def test_arrays_come_back_whatever_the_child_prints():
    values = np.arange(100_000, dtype=np.float32).reshape(-1, 4)
    np.testing.assert_equal(
        call_in_child("torch_children", "scale", {"factor": 2}, {"values": values}), {"scaled": 2 * values}
    )


@pytest.mark.parametrize(("is_killed", "words"), [(False, "ValueError: no good"), (True, "signal 9")])
def test_a_failure_names_its_cause(is_killed, words):
    with pytest.raises(FreshfeedError, match=words):
        call_in_child("torch_children", "fail", {"is_killed": is_killed}, {})


def test_the_child_dies_with_its_parent(tmp_path):
    file = tmp_path / "pid"
    call = f"call_in_child('torch_children', 'linger', {{'file': {str(file)!r}}}, {{}})"
    script = f"from {call_in_child.__module__} import call_in_child; {call}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent) as parent:
        child = psutil.Process(int(eventually(lambda: file.exists() and file.read_text(), 60)))
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended, 5)

"""A command ends without Python's own clean-up, so its exit code must still say whether the output was written."""

import os
import subprocess
import sys

import pytest

import tokenloom as tl


def show_into(stdout, folder):
    # More than the buffer of a pipe or a device holds, and less than what Python's text layer keeps back.
    tl.prepare(["x" * 5500], folder, tokenizer="bytes")
    command = [sys.executable, "-m", "tokenloom", "show", folder, "--document", "0"]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line_of_error(tmp_path):
    with open("/dev/full", "w") as full:
        ended = show_into(full, tmp_path)
    assert ended.returncode == 1
    assert ended.stderr == "Error: Cannot write the output: No space left on device. Send it somewhere else.\n"


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        ended = show_into(pipe, tmp_path)
    assert (ended.returncode, ended.stderr) == (1, "")

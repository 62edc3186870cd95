"""A command ends without Python's own clean-up, so its exit code must still say whether the output was written."""

import os
import subprocess
import sys

import pytest

import tokenloom as tl
from tokenloom.cli import main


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


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_what_is_printed_to_a_closed_stream_is_discarded(closed, tmp_path, monkeypatch, capsys):
    (tmp_path / "in.txt").write_text("text")
    with monkeypatch.context() as patch:
        patch.setattr(sys, closed, None)
        for name, code in [("in.txt", 0), ("absent.txt", 1)]:
            with pytest.raises(SystemExit) as stopped:
                main(["prepare", str(tmp_path / name), "--tokenizer", "bytes", "--out", str(tmp_path / "out")])
            assert stopped.value.code == code
        getattr(sys, closed).close()
    out, err = capsys.readouterr()
    assert ("Ready" in out, "Error" in out + err) == (closed != "stdout", closed != "stderr")


def test_one_of_a_kind_is_not_in_the_plural(tmp_path, cli):
    (tmp_path / "in.txt").write_text("some text")
    data, hits = tmp_path / "data", tmp_path / "hits"
    assert "1 record read = 1 document +" in cli("prepare", tmp_path / "in.txt", "--tokenizer=bytes", "--out", data).out
    assert "1 step, which holds 1" in cli("find", data, "some", "--seq-len", 8, "--out", hits).out
    assert "1 span in 1 document\n" in cli("select", data, "--cut", hits, "--out", tmp_path / "cut").out


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        ended = show_into(pipe, tmp_path)
    assert (ended.returncode, ended.stderr) == (1, "")

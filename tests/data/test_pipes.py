"""Rows and samples on a pipe are answered as they come, and none before a fault is lost."""

import io
import os
import signal
import threading

import numpy as np
import pytest

from spirula import SpirulaError
from spirula.data.pipes import read_lines, read_pipe, read_raw


class Live:
    """A pipe on which one line arrives at a time."""

    def __init__(self, text):
        self.unread = text.encode().splitlines(keepends=True)

    def read1(self, _):
        return self.unread.pop(0) if self.unread else b""


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{}.5,2\n"),
        ("", "{}.5 2\r"),
        ("Logger 2.1 is ready\nBaud 9600\n", "{},5;2\r\n"),
        ("y,u\n", "2,{}.5\n"),
        ("rig,u,y\n", "left,{}.5,2\n"),
        ("Source,u,y\nProbe,10,10\nSecond,Volt,Volt\n", "0,{}.5,2\n"),
        ("X,u,y,Start,Increment,\nSequence,Volt,Volt,0,1e-3\n", "0,{}.5,2,\n"),
        ("Trigger source,y,\nTrigger level,0.5,\nTIME,u,y\n", "10:00:00,{}.5,2\n"),
    ],
)
def test_each_row_is_answered_before_the_next_comes(head, row):
    pipe = Live(head + "".join(map(row.format, range(4))))
    blocks = read_lines(pipe, 2, ["u", "y"], needs_header=False)
    answers = [(block.tolist(), len(pipe.unread)) for block in blocks]
    assert answers == [([[n + 0.5, 2]], 3 - n) for n in range(4)]


@pytest.mark.parametrize("bad", ["nan,1", "1,", "oops", "1,2,3", "1,inf", '1,"2"3', ",\n1,2"])
@pytest.mark.parametrize("count", [3, 3000])
def test_the_rows_before_a_bad_line_come_first(bad, count):
    pipe, blocks = io.BytesIO(b"0.5,1\n" * count + bad.encode() + b"\n"), []
    with pytest.raises(SpirulaError, match=rf"[Ll]ine {count + 1}\b"):
        blocks.extend(read_lines(pipe, 2, [], needs_header=False))
    assert np.concatenate(blocks).tolist() == [[0.5, 1]] * count


def test_the_samples_before_a_bad_one_come_first():
    pipe, blocks = io.BytesIO(np.array([1, 2, 3, 4, 5, np.nan, 7, 8], "<f4").tobytes()), []
    with pytest.raises(SpirulaError, match=r"nan .* row 2"):
        blocks.extend(read_raw(pipe, 2, "f32le"))
    assert np.concatenate(blocks).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("1,5\n", "2 cells"), ("v\n1\n", "no column 'u'"), ("hello\nthere\n", "no rows of numbers")],
)
def test_refusals(text, message):
    with pytest.raises(SpirulaError, match=message):
        list(read_lines(Live(text), 1, ["u"], needs_header=False))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_ctrl_c_ends_the_wait_on_a_quiet_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "sensor")
    sensor = os.open(path, os.O_RDWR)
    os.write(sensor, b"0.5\n" * 3000)  # enough for Polars, which takes over the signal
    blocks = read_pipe(path, 1, None)
    assert len(next(blocks)) == 3000
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    (rescue := threading.Timer(20, os.write, [sensor, b"1\n"])).start()
    with pytest.raises(KeyboardInterrupt):
        next(blocks)
    assert not rescue.finished.is_set()
    rescue.cancel()
    os.close(sensor)

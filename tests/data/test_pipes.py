"""Rows and samples on a pipe are answered as they come, and none before a fault is lost."""

import io
import os
import signal
import threading

import numpy as np
import pytest
from helpers import LivePipe

from spirula import SpirulaError
from spirula.data.pipes import read_lines, read_pipe, read_raw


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
        ("", "y:2,u:{}.5\r\n"),
        ("rate=100\nu,y\n", "{}.5,2\n"),
        ("12:00:00.950 -> Ready\n", "12:00:01.123 -> {}.5,2\n"),
    ],
)
def test_each_row_is_answered_before_the_next_comes(head, row):
    pipe = LivePipe(head + "".join(map(row.format, range(4))))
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


@pytest.mark.parametrize("bad", ["1\0,2", "lost,contact", "x" * 200_000], ids=len)
@pytest.mark.parametrize("names", [[], ["u", "y"]])
def test_lines_that_piled_up_lose_no_more_than_live_ones(bad, names):
    text = "u,y\n" * bool(names) + "0.5,1\n" * 2 + f"{bad}\n" + "0.5,3\n" * 9
    for pipe in LivePipe(text), io.BytesIO(text.encode()):
        blocks = []
        with pytest.raises(SpirulaError, match=rf"[Ll]ine {3 + bool(names)}\b"):
            blocks.extend(read_lines(pipe, 2, names, needs_header=False))
        assert np.concatenate(blocks).tolist() == [[0.5, 1]] * 2


@pytest.mark.parametrize("bad", ["u:3", "u:3,y:", "u:3,5,y:4", "u:3,y:4,u:5,y:6", "3,4", "Reset"])
def test_a_garbled_row_of_named_values_is_refused(bad):
    pipe, blocks = io.BytesIO(f"u:1,y:2\ny:2,u:1\nu:1,y:2\n{bad}\nu:1,y:2\n".encode()), []
    with pytest.raises(SpirulaError, match=r"line 4\b"):
        blocks.extend(read_lines(pipe, 2, ["u", "y"], needs_header=True))
    assert np.concatenate(blocks).tolist() == [[1, 2]] * 3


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
        list(read_lines(LivePipe(text), 1, ["u"], needs_header=False))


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

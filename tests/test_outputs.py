"""Outputs are claimed, nothing is replaced unasked, and what came from a pipe is kept."""

import errno
import io
import os
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
import soundfile
from helpers import spirula

from spirula import LanguageModel, SignalModel, SpirulaError, save
from spirula.data import writers
from spirula.data.writers import write_blocks
from spirula.files import PIPE, atomic_path, claim_folder

ROWS = np.arange(10)[:, None] / 16
FIT = "fit text text.txt --width 4 --blocks 1 --state-size 2 --context 8 --steps 1 --quiet"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _models():
    save(SignalModel(1, 1, width=2, blocks=1, inputs=["u"], sample_rate=8000), "model")
    save(LanguageModel(width=4, blocks=1), "writer")
    Path("in.csv").write_text("u\n" + "0.5\n" * 300)
    Path("text.txt").write_text("abc " * 50)


def names():
    return {path.name for path in Path().iterdir()}


def read(name):
    if str(name).endswith(".csv"):
        return np.loadtxt(name, skiprows=1, ndmin=2).tolist()
    return soundfile.read(name, always_2d=True)[0].tolist()


def write(name, blocks, **flags):
    return write_blocks(Path(name), ["y"], blocks, sample_rate=8000, **flags)


@contextmanager
def room_for(size):
    """Writes fail past this many bytes of a file, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def stalled_writer(name, source):
    """Another process, which has written ROWS and waits for more."""
    program = f"""
import signal, sys, numpy, pathlib, spirula.data.writers as writers
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def blocks():
    yield numpy.array({ROWS.tolist()})
    print(flush=True)
    sys.stdin.read()
out, source = pathlib.Path("{name}"), pathlib.Path("{source}")
writers.write_blocks(out, ["y"], blocks(), sample_rate=8000, source=source)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline(), child.stderr.read()
        yield child


@pytest.mark.parametrize(
    ("name", "ending", "kept"),
    [
        ("log.csv", signal.SIGKILL, "log.csv"),
        ("log.wav", signal.SIGKILL, "log.wav"),
        ("log.flac", signal.SIGKILL, "log.flac.wav"),
        ("log.flac", signal.SIGTERM, "log.flac"),
        ("log.csv", signal.SIGINT, "log.csv"),
        ("log.wav", signal.SIGHUP, "log.wav"),
    ],
)
def test_what_came_from_a_pipe_survives_any_signal(name, ending, kept):
    with stalled_writer(name, PIPE) as child:
        child.send_signal(ending)
        assert child.wait() == -ending
    assert read(kept) == ROWS.tolist()
    assert ending == signal.SIGKILL or names() == {kept}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_on_a_file_leaves_nothing_and_frees_its_claim(ending):
    with stalled_writer("out.csv", "in.csv") as child:
        with pytest.raises(SpirulaError, match=r"Another run is writing out\.csv"):
            write("out.csv", [ROWS], overwrite=True)
        child.send_signal(ending)
        assert child.wait() == -ending
    assert ending == signal.SIGKILL or not names()
    write("out.csv", [ROWS])
    assert names() == {"out.csv"}


def test_a_pipe_reaches_the_disk_while_it_is_silent(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_size))

    def blocks():
        yield ROWS
        patience = iter(range(1, 500))
        while Path("log.csv").stat().st_size not in synced:
            assert next(patience, None)
            time.sleep(0.02)

    assert write("log.csv", blocks(), source=PIPE) == 10


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize("name", ["log.csv", "log.wav", "log.flac"])
def test_a_bad_line_keeps_the_rows_before_it(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"0.1\n0.2\nnan\n0.3\n")))
    model = SignalModel(1, 1, width=2, blocks=1, sample_rate=8000)
    model.target_scaling.spread.fill_(0.01)
    save(model, "soft")
    assert spirula(f"run soft - --out {name}") == 1
    said = capsys.readouterr().err
    assert re.search(f"The rows so far are in .*{name}\n.* a gap .* data row 2", said), said
    assert len(read(name)) == 2


def test_the_samples_before_one_that_clips_are_kept():
    with pytest.raises(SpirulaError, match="sample 19 is"):
        write("log.flac", [ROWS, ROWS + 15 / 32], source=PIPE)
    assert read("log.flac") == [*ROWS.tolist(), *(ROWS[:9] + 15 / 32).tolist()]
    with pytest.raises(SpirulaError, match="sample 9 is"):
        writers.write_pipe(pipe := io.BytesIO(), [2 * ROWS], "s16le")
    assert len(pipe.getvalue()) == 18


@pytest.mark.parametrize("name", ["log.csv", "log.flac"])
def test_a_pipe_that_fails_at_once_leaves_the_old_file(name):
    Path(name).write_text("old")
    with pytest.raises(SpirulaError, match="shape"):
        write(name, [ROWS[:0], ROWS.T], source=PIPE, overwrite=True)
    assert (Path(name).read_text(), names()) == ("old", {name})


@pytest.mark.parametrize("source", [None, PIPE])
@pytest.mark.parametrize("suffix", [".csv", ".flac"])
def test_a_file_that_appears_meanwhile_stays_and_so_does_the_result(source, suffix):
    def blocks():
        Path(f"out{suffix}").write_text("mine")
        yield ROWS

    with pytest.raises(SpirulaError, match=f"The result is in .*out-2{suffix}"):
        write(f"out{suffix}", blocks(), source=source)
    assert (Path(f"out{suffix}").read_text(), read(f"out-2{suffix}")) == ("mine", ROWS.tolist())


@pytest.mark.parametrize("source", [None, PIPE])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_overwriting_goes_through_a_link_and_keeps_the_mode(source, mode):
    (real := Path("real.csv")).touch()
    real.chmod(mode)
    Path("link.csv").symlink_to(real)
    write("link.csv", [ROWS], overwrite=True, source=source)
    assert Path("link.csv").is_symlink()
    assert (read(real), real.stat().st_mode & 0o777) == (ROWS.tolist(), mode)


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model in.csv --out in.csv", "is an input"),
        ("run model in.csv --out link.csv", "is an input"),
        ("run writer --prompt a --out writer/config.json", "is an input"),
        ("run model in.csv --out fifo.csv", "a device or a pipe"),
        ("export model --out amp.nam", "must end in .c, .lv2 or .onnx"),
        ("export model --out amp.h", "must end in .c, .lv2 or .onnx"),
    ],
)
def test_refused_outputs(line, message, capsys):
    Path("link.csv").symlink_to("in.csv")
    os.mkfifo("fifo.csv")
    before = names(), Path("in.csv").read_text()
    assert spirula(f"{line} --overwrite") == 1
    assert message in capsys.readouterr().err
    assert (names(), Path("in.csv").read_text()) == before


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize(("out", "mine"), [("amp.c", "amp.h"), ("amp.lv2", "amp.lv2/amp.c")])
def test_an_export_of_several_files_replaces_none_unasked(out, mine, capsys):
    Path(mine).parent.mkdir(exist_ok=True)
    Path(mine).write_text("mine")
    before = set(Path().rglob("*"))
    assert spirula(f"export model --out {out}") == 1
    assert "already exists" in capsys.readouterr().err
    assert (set(Path().rglob("*")), Path(mine).read_text()) == (before, "mine")


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize(
    ("line", "out"),
    [
        (FIT, "folder"),
        (f"{FIT} --resume", "folder"),
        ("demo", "folder"),
        ("run model in.csv", "out.csv"),
        ("run writer --prompt a", "out.txt"),
        ("inspect model", "out.png"),
        ("export model", "out.onnx"),
        ("export model", "out.c"),
    ],
)
def test_the_second_writer_is_refused(line, out, capsys):
    with (atomic_path if "." in out else claim_folder)(Path(out)) as first:
        with ThreadPoolExecutor() as pool:
            assert pool.submit(spirula, f"{line} --out {out}").result() == 1
        (first or Path(out, "first")).write_text("first")
    assert f"Another run is writing {out}" in capsys.readouterr().err
    assert not list(Path().rglob(".*"))


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize(
    ("line", "path"),
    [
        (f"{FIT} --out new/fit", "new/fit/checkpoint.safetensors"),
        ("export model --out new/out.onnx", "new/out.onnx"),
        ("run model in.csv --out new/out.csv", "new/out.csv"),
    ],
)
def test_a_full_disk_is_reported_with_the_path(line, path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = names()
    monkeypatch.setattr(os, "fsync", full)
    assert spirula(line) == 1
    assert f"{path}: No space left on device" in capsys.readouterr().err
    assert names() == before


@pytest.mark.parametrize("name", ["log.csv", "log.wav"])
def test_a_full_disk_leaves_a_pipes_whole_rows(name):
    with pytest.raises(SpirulaError, match=f"Cannot write {name}"), room_for(1000):
        write(name, [ROWS] * 100, source=PIPE)
    assert len(rows := read(name)) >= 100
    assert rows == ROWS.tolist() * (len(rows) // 10)


@pytest.mark.parametrize("length", [1000, 50_000])
def test_a_full_disk_leaves_no_part_of_a_flac_file(length):
    noise = np.random.default_rng(0).uniform(-1, 1, (length, 1))
    with pytest.raises(SpirulaError, match=r"Cannot write out\.flac"), room_for(1000):
        write("out.flac", [noise])
    assert not names()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("limit", "form"), [(2**31, "WAV"), (200, "RF64")])
def test_a_wav_file_becomes_rf64_when_it_outgrows_its_header(limit, form, monkeypatch):
    monkeypatch.setattr(writers, "_LARGEST_RIFF", limit)
    stereo = np.hstack([ROWS, -ROWS])
    assert write_blocks(Path("a.wav"), "lr", [stereo] * 3, sample_rate=44100) == 30
    assert soundfile.info("a.wav").format == form
    rate, samples = scipy.io.wavfile.read("a.wav")
    assert (rate, samples.tolist(), read("a.wav")) == (44100, *[stereo.tolist() * 3] * 2)

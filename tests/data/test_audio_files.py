import numpy as np
import pytest
import soundfile

from spirula.data import writers
from spirula.data.records import is_audio, read_record, sample_rate
from spirula.data.writers import write_blocks
from spirula.errors import SpirulaError

SAMPLES = np.random.default_rng(0).integers(-(2**15), 2**15, (20_000, 2)) / 2**15


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("a.WAV", kind) for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")]
    + [("a.flac", "PCM_16"), ("a.flac", "PCM_24")],
)
@pytest.mark.parametrize("channels", [1, 2])
def test_every_depth_has_the_same_scale(tmp_path, name, subtype, channels):
    path, samples = tmp_path / name, SAMPLES[:, :channels]
    soundfile.write(path, samples, 8000, subtype)
    assert is_audio(path)
    assert sample_rate(path) == 8000
    np.testing.assert_array_equal(read_record(path, None), samples)
    np.testing.assert_array_equal(read_record(path, None, slice(7, 17_000)), samples[7:17_000])


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
@pytest.mark.parametrize("kept", [10, 30_000])
def test_a_cut_file_is_not_shortened(tmp_path, name, kept):
    path = tmp_path / name
    soundfile.write(path, SAMPLES, 8000)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SpirulaError, match="damaged"):
        read_record(path, None)


def test_a_wav_from_a_pipe_declares_no_size(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, SAMPLES, 8000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    np.testing.assert_array_equal(read_record(path, None), SAMPLES)


def test_refused_audio(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, [[0, 0], [0, np.nan]], 8000, "FLOAT")
    with pytest.raises(SpirulaError, match="nan in channel 1 of the audio at data row 1"):
        read_record(path, None)
    with pytest.raises(SpirulaError, match="which has 2 rows"):
        read_record(path, None, slice(3))
    with pytest.raises(SpirulaError, match="is audio"):
        read_record(path, ["u"])


def test_written_audio_never_clips(tmp_path):
    path = tmp_path / "a.wav"
    assert write_blocks(path, ["l", "r"], np.split(8 * SAMPLES, 4), sample_rate=44100) == 20_000
    assert sample_rate(path) == 44100
    np.testing.assert_array_equal(read_record(path, None), 8 * SAMPLES)


def test_a_wav_cannot_outgrow_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "MAX_WAV_BYTES", 100)
    with pytest.raises(SpirulaError, match=r"a\.wav would pass"):
        write_blocks(tmp_path / "a.wav", ["l", "r"], [SAMPLES], sample_rate=8000)
    assert not list(tmp_path.iterdir())

import numpy as np
import pytest
import soundfile

from spirula.data.records import is_audio, read_record, sample_rate
from spirula.data.sequences import read_examples
from spirula.data.writers import write_blocks
from spirula.errors import SpirulaError
from spirula.tasks import FitSignal, fit_signal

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


def test_a_flac_from_a_pipe_declares_no_length(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", SAMPLES, 8000)
    content = bytearray(path.read_bytes())
    content[22:42] = bytes(20)  # the count of samples, and their checksum
    path.write_bytes(content)
    np.testing.assert_array_equal(read_record(path, None), SAMPLES)
    np.testing.assert_array_equal(read_record(path, None, slice(5, 9000)), SAMPLES[5:9000])
    np.testing.assert_array_equal(next(read_examples(path, labelled=False)).parts[0], SAMPLES)
    with pytest.raises(SpirulaError, match="which has 20000 rows"):
        read_record(path, None, slice(20_001))


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32", "IMA_ADPCM", "MS_ADPCM", "ULAW"])
def test_compressed_wav(tmp_path, subtype):
    tone = 0.5 * np.sin(np.arange(8000) / 10)
    soundfile.write(path := tmp_path / "a.wav", tone, 8000, subtype)
    assert np.abs(read_record(path, None, slice(1000, 8000))[:, 0] - tone[1000:]).mean() < 0.03
    assert len(next(read_examples(path, labelled=False)).parts[0]) >= 8000


@pytest.mark.parametrize("form", ["WAV", "RF64"])
@pytest.mark.parametrize("declared", [0, 4000, 100_000])
def test_a_header_with_another_length_is_named(tmp_path, form, declared):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 8000, "PCM_16", format=form)
    np.testing.assert_array_equal(read_record(path, None), SAMPLES)
    content = bytearray(path.read_bytes())
    place = content.index(b"data") + 4 if form == "WAV" else content.index(b"ds64") + 16
    content[place : place + 4] = declared.to_bytes(4, "little")
    path.write_bytes(content)
    with pytest.raises(SpirulaError, match=f"gives {declared:,} bytes .* has 80,000"):
        read_record(path, None)


@pytest.mark.parametrize("ending", [b"LIST\4\0\0\0INFO", b"TAG" + bytes(125), bytes(100)])
def test_notes_may_follow_the_samples(tmp_path, ending):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 8000)
    path.write_bytes(path.read_bytes() + ending)
    np.testing.assert_array_equal(read_record(path, None), SAMPLES)


def test_a_constant_target_is_refused(tmp_path):
    dry, wet, table = (tmp_path / name for name in ("dry.wav", "wet.wav", "a.csv"))
    soundfile.write(dry, SAMPLES, 8000)
    soundfile.write(wet, SAMPLES * [1, 0], 8000)
    with pytest.raises(SpirulaError, match=r"constant: channel 1 of .*wet\.wav is 0"):
        fit_signal(FitSignal(dry, target=wet, out=tmp_path / "a"))
    table.write_text("u,y\n1,2.5\n2,2.5\n")
    with pytest.raises(SpirulaError, match="constant: 'y'"):
        fit_signal(FitSignal(table, ["u"], ["y"], out=tmp_path / "b"))

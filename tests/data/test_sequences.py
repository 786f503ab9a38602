"""Labelled sequences, as people save them."""

import zipfile

import numpy as np
import polars as pl
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from spirula import SpirulaError
from spirula.data.sequences import hold, read_examples

ROWS = [("a", [0.5, -1.25, 3.0]), ("b", [2.5, 0.125]), ("a", [1.5, 2.5, 3.5])]
CLEAN = "a\t0.5\t-1.25\t3.0\nb\t2.5\t0.125\tNaN\na\t1.5\t2.5\t3.5\n"
TS = "# a note\n@problemName P\n@classLabel true a b\n@data\n"


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    return [(e.label, e.parts[0].squeeze(1).tolist()) for e in read_examples(path, **options)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", "  "),
        CLEAN.replace("\t", ";").replace(".", ","),
        CLEAN.replace("NaN", ""),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Results of 2024\n\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\t\n"),
        "Label\t0\t1\t2\n" + CLEAN,
        "A title\nt1,t2,t3, Class \n0.5,-1.25,3.0,a\n2.5,0.125,,b\n1.5,2.5,3.5,a\n",
        "Kind;Date;t1;t2;t3\na;1.2.24;0,5;-1,25;3\nb;2.2.24;2,5;0,125;\na;3.2.24;1,5;2,5;3,5\n",
        ",label,0,1,2\n0,a,0.5,-1.25,3.0\n1,b,2.5,0.125,\n2,a,1.5,2.5,3.5\n",
        "label\t400\t402\t404\n" + CLEAN,
        CLEAN + "Mean\t1\t1\t1\nMax\t2\t2\t3\n",
        CLEAN + "\nTotal\t1\t1\t1\nAverage\t2\t2\t3\n",
        CLEAN.replace("\nb", "\n#b\t9\t9\t9\nb"),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        "Sampling rate\t100\nlabel\tt1\tt2\tt3\n" + CLEAN,
        *(
            f"{name},label,t1,t2,t3\n7,a,0.5,-1.25,3.0\n8,b,2.5,0.125,\n9,a,1.5,2.5,3.5\n"
            for name in ("sample_id", "subject", "Unnamed: 0", "Patient No.", "age")
        ),
        "id,Jan,Feb,Mar,class,notes\n7,0.5,-1.25,3.0,a,x\n8,2.5,0.125,,b,x\n9,1.5,2.5,3.5,a,x\n",
    ],
)
def test_tables(content, tmp_path):
    assert read(tmp_path / "a.tsv", content) == ROWS


@pytest.mark.parametrize("change", [str, str.upper, lambda text: text.replace("\n", "\r\n\r\n")])
def test_ts(change, tmp_path):
    content = change(TS) + "0.5,-1.25,3.0:a\n2.5, 0.125,?:b\n1.5,2.5,3.5,:a"
    assert read(tmp_path / "a.ts", content) == ROWS


@given(
    st.integers(1, 3).flatmap(
        lambda channels: st.lists(
            st.lists(
                st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * channels),
                min_size=1,
            ),
            min_size=1,
        )
    )
)
def test_any_ts_file_reads_back(tmp_path_factory, sequences):
    path = tmp_path_factory.getbasetemp() / "any.ts"
    lines = [
        ":".join(",".join(map(repr, c)) for c in zip(*steps, strict=True)) for steps in sequences
    ]
    path.write_text(TS + "".join(f"{line}:a\n" for line in lines))
    assert [list(map(tuple, e.parts[0].tolist())) for e in read_examples(path)] == sequences


@given(
    st.text('01.,;:\t\n "a?@e-', max_size=40), st.sampled_from([("any.ts", TS), ("any.tsv", "")])
)
def test_any_text_is_read_or_refused(tmp_path_factory, text, kind):
    path = tmp_path_factory.getbasetemp() / kind[0]
    path.write_text(kind[1] + text)
    try:
        examples = list(read_examples(path))
    except SpirulaError as error:
        examples, message = [], str(error)
        assert kind[0] in message
    assert all(e.label and e.parts[0].size and np.isfinite(e.parts[0]).all() for e in examples)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "a.tsv is empty"),
        ("a.tsv", "1\t2.5\t3\n\n2\t4\n", "Line 3 of .*a.tsv .* is ragged"),
        ("a.tsv", "1\t2.5\t3\n2\t4\t5\t6\n", "Line 2 of .*a.tsv .* is ragged"),
        ("a.tsv", "1\t2.5\t3\n2\tx\t5\n", "Line 2 .* 'x'"),
        ("a.tsv", "1\t2.5\t3\t1\n2\t4\t\t5\n", "Line 2 .* step 1"),
        ("a.tsv", "1\t2,500\t3\n", "ambiguous"),
        ("a.csv", "a,#N/A,#N/A,#N/A,1\nb,2,2,1,1\nb,1,3,1,1\n", "Line 1 .* gap .* step 0"),
        ("a.csv", "a,1.5,2\nb\0,2,2\n", "not text"),
        ("a.csv", "t1,t2,t3\n1.5,2,3\n", "no label"),
        ("a.ts", "", "a.ts is empty"),
        ("a.ts", TS, "a.ts is empty"),
        ("a.ts", TS + "1,2:3:a", "Line 5 .* is ragged"),
        ("a.ts", TS + "1,2:c", "Line 5 .* 'c'"),
        ("a.ts", "@equalLength true\n" + TS + "1,2:a\n1:b", "Line 7 .* is ragged"),
        ("a.ts", "@timeStamps true\n" + TS + "(0,1),(1,2),(5,3):a", "steps from 1 to 4"),
        ("a.npz", "", "a.npz is empty"),
        ("a.doc", "", "not a .ts"),
    ],
)
def test_faults_are_named(name, content, message, tmp_path):
    with pytest.raises(SpirulaError, match=message):
        read(tmp_path / name, content)


def test_a_header_of_wavelengths_is_no_class(tmp_path):
    rows = [f"{'ab'[n % 2]},{n}.5,0.25,{n % 3}\n" for n in range(12)]
    found = read(tmp_path / "a.csv", "Species,400,402,404\n" + "".join(rows))
    assert [label for label, _ in found] == list("ab" * 6)
    found = read(tmp_path / "a.csv", "Kind,400,402,404\n1,0.5,2,1\n2,3,1,2.5\n")
    assert found == [("1", [0.5, 2, 1]), ("2", [3, 1, 2.5])]


def test_classes_may_have_the_names_of_footers(tmp_path):
    labels = ["target", "min", "min", "target", "max", "max"]
    found = read(tmp_path / "a.csv", "".join(f"{label},0.5,1.5\n" for label in labels))
    assert [label for label, _ in found] == labels


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(["Bär", "Bör"], "latin-1"), (["кот", "Bär"], "utf-16")],
)
@pytest.mark.parametrize(("name", "row"), [("a.csv", "{},0.5,1.5\n"), ("a.ts", "0.5,1.5:{}\n")])
def test_labels_in_other_encodings(tmp_path, labels, encoding, name, row):
    text = "@data\n" * (name == "a.ts") + "".join(map(row.format, labels * 20))
    (tmp_path / name).write_text(text, encoding)
    assert [label for label, _ in read(tmp_path / name)] == labels * 20


def test_labels_in_any_code_page_stay_apart(tmp_path):
    for labels, encoding in [(["кот", "пес"], "cp1251"), (["猫", "犬"], "cp932")]:
        (tmp_path / "a.csv").write_text("".join(f"{x},0.5,1\n" for x in labels), encoding)
        assert len({label for label, _ in read(tmp_path / "a.csv")}) == 2
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=[b"B\xe4r", b"B\xf6r"])
    assert len({label for label, _ in read(tmp_path / "a.npz")}) == 2


def test_ts_gaps_and_stamps(tmp_path):
    assert read(tmp_path / "a.ts", TS + "?,1,?,NaN,4,?:a") == [("a", [1, 1, 2, 3, 4])]
    for stamps in (["0", "1"], ["2024-02-01 10:00:00", "2024-02-01 10:01:00"]):
        content = "@timeStamps true\n" + TS + "({},0.5),({},2):b".format(*stamps)
        assert read(tmp_path / "a.ts", content) == [("b", [0.5, 2])]


def test_parquet(tmp_path):
    steps = {f"t{n}": [[*values, None][n] for _, values in ROWS] for n in range(3)}
    pl.DataFrame({"id": [7, 8, 9], **steps, "label": list("aba")}).write_parquet(
        tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == ROWS


def test_more_channels_than_steps_need_a_word(tmp_path):
    x = np.arange(60.0).reshape(2, 3, 10)
    np.savez(path := tmp_path / "a.npz", x=x, y=[0, 1])
    with pytest.raises(SpirulaError, match=r"--channels-first .* --channels-last"):
        next(read_examples(path))
    for options, expected in [
        ({"channels_first": True}, x[0].T),
        ({"channels_first": False}, x[0]),
        ({"channels": 3}, x[0].T),
    ]:
        np.testing.assert_array_equal(next(read_examples(path, **options)).parts[0], expected)


def test_numeric_labels_have_one_spelling(tmp_path):
    rows = read(tmp_path / "a.txt", "  1.0000000e+00  2.5  3.5\n  1  2.5  3.5\n -1.0  2.5  3.5\n")
    assert [label for label, _ in rows] == ["1", "1", "-1"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npz(save, order, tmp_path):
    x = np.array([[*values, np.nan][:3] for _, values in ROWS], order=order)
    save(tmp_path / "a.npz", x=x, y=list("aba"))
    save(tmp_path / "b.npz", x=np.nan_to_num(x)[..., None], y=[b"a", b"b", b"a"], lengths=[3, 2, 3])
    assert read(tmp_path / "a.npz") == read(tmp_path / "b.npz") == ROWS


def test_npz_objects_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 3)), y=np.array([print, print]))
    with pytest.raises(SpirulaError, match="Python objects"):
        read(tmp_path / "a.npz")


def test_audio_in_a_folder_or_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "sounds.zip", "w") as archive:
        for index, (label, subtype) in enumerate(
            [("no", "PCM_16"), ("yes", "PCM_24"), ("yes", "FLOAT")]
        ):
            (path := tmp_path / "sounds" / label / f"{index}.WAV").parent.mkdir(
                parents=True, exist_ok=True
            )
            soundfile.write(path, [0.25] * (index + 1), 8000, subtype)
            archive.write(path, path.relative_to(tmp_path))
            archive.writestr(f"__MACOSX/sounds/{label}/._{index}.WAV", "")
    expected = [("no", [0.25]), ("yes", [0.25] * 2), ("yes", [0.25] * 3)]
    assert read(tmp_path / "sounds") == read(tmp_path / "sounds.zip") == expected


def test_data_larger_than_memory_is_refused_with_its_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**22, 2**20)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(SpirulaError, match=r"16,384\.0 GiB"):
        hold(read_examples(tmp_path / "a.npz", held=True))

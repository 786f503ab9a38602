import datetime
import zipfile

import numpy as np
import openpyxl
import pytest

from spirula import SpirulaError
from spirula.data import text_files, tree
from spirula.data.records import read_blocks, read_record
from spirula.data.sequences import read_examples

DAY = datetime.datetime(2024, 2, 1)


def sheet(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def test_a_record_under_a_title(tmp_path):
    rows = [
        ["Rig 4, second run"],
        [],
        ["Date", " U ", "y, volts"],
        [DAY, 1e-9, 1234.5],
        [],
        [DAY, -2, 1 / 3],
    ]
    record = read_record(sheet(tmp_path / "a.xlsx", rows), ["u", "y, volts"])
    np.testing.assert_allclose(record, [[1e-9, 1234.5], [-2, 1 / 3]], rtol=1e-15)


def test_a_sheet_of_notes_is_passed_over(tmp_path):
    path = sheet(tmp_path / "a.xlsx", [["Exported on Monday"]], [[], [None, "u"], [None, 1.5]])
    assert read_record(path, ["u"]).tolist() == [[1.5]]


def test_sequences_of_unequal_lengths(tmp_path):
    path = sheet(tmp_path / "a.xlsx", [["a", 0.5, 1.5], ["b", 1, 2.5, 3], ["a", 4.5]])
    found = [(e.label, e.parts[0].ravel().tolist()) for e in read_examples(path)]
    assert found == [("a", [0.5, 1.5]), ("b", [1, 2.5, 3]), ("a", [4.5])]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([], "is empty"),
        ([[["u"], [1]], [["u"], [2]]], "has the sheets"),
        ([[["u", "y"], [1, 2], [None, 3]]], "a gap"),
        ([[["u", "y"], ["=1+1", 2]]], "a gap"),
        ([[["u", "y"], [DAY, 2]]], "2024-02-01"),
    ],
)
def test_faults_are_named(sheets, message, tmp_path):
    with pytest.raises(SpirulaError, match=message):
        read_record(sheet(tmp_path / "a.xlsx", *sheets), ["u"])


def test_damage_and_size(tmp_path, monkeypatch):
    path = sheet(tmp_path / "a.xlsx", [["u"], [1]])
    monkeypatch.setattr(text_files, "MAX_SHEET_BYTES", 100)
    with pytest.raises(SpirulaError, match="unpacks to"):
        next(read_blocks(path, ["u"]))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(SpirulaError, match="damaged"):
        next(read_blocks(path, ["u"]))


def test_a_zip_that_unpacks_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MAX_ZIP_BYTES", 1500)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("a/1.wav", "b/1.wav"):
            archive.writestr(name, bytes(1000))
    with pytest.raises(SpirulaError, match="unpacks to"):
        next(read_examples(tmp_path / "a.zip"))

"""Exported C that labels whole sequences."""

import subprocess

import c_programs
import numpy as np
import pytest
import torch
from helpers import assert_near, fitted_bank, spirula, trained

from spirula import Classifier, SpirulaError, export_c, export_lv2, export_onnx, save

# Each sequence gets exactly the memory that the header asks for, misaligned and full of NaN.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const size_t samples = (size_t)atol(argv[i]), size = model_work_size(samples);
        char *work = (char *)malloc(size + 1);
        void *in = malloc(4 * samples * MODEL_INPUTS + !samples);
        float out[MODEL_OUTPUTS + 1] = {0};
        memset(work, 0xff, size + 1);
        if (fread(in, 4 * MODEL_INPUTS, samples, stdin) != samples) return 2;
        out[MODEL_OUTPUTS] = (float)model_label(work + 1, in, samples, out);
        fwrite(out, sizeof out, 1, stdout);
        free(work), free(in);
    }
    return 0;
}
"""


def stack(inputs=2, **options):
    return trained(Classifier(inputs, "abc", width=9, blocks=2, trunc_len=64, **options)).eval()


def label_in_c(folder, sequences, *flags):
    (folder / "main.c").write_text(MAIN)
    files = "model.c", "main.c", "-o", "main", "-lm"
    c_programs.build("-std=c99", *c_programs.STRICT, *flags, *files, cwd=folder)
    done = subprocess.run(
        [folder / "main", *(str(len(x)) for x in sequences)],
        input=b"".join(x.numpy().tobytes() for x in sequences),
        capture_output=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert not done.returncode, done.stderr[:3000]
    rows = torch.tensor(np.frombuffer(done.stdout, np.float32)).view(len(sequences), -1)
    return rows[:, :-1], rows[:, -1].long()


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (fitted_bank, ["-march=native"]),
        (lambda: fitted_bank(frame=3), ["-DSPIRULA_PLAIN"]),
        (lambda: stack(frame=3, state_size=4), []),
        (lambda: stack(7, tokens=True, state_size=12, norm="layer"), ["-DSPIRULA_PLAIN"]),
    ],
)
def test_c_labels_sequences_of_any_length(make, flags, tmp_path, tmp_path_factory):
    model, lengths = make(), (1, 2, 7, 80, 1001)
    save(model, tmp_path / "saved")
    assert spirula(f"export {tmp_path}/saved --out {tmp_path}/model.c") == 0
    sequences = [
        torch.randint(7, (n,), dtype=torch.int32) if model.tokens else torch.randn(n, 2)
        for n in lengths
    ]
    faulty = [sequences[0][:0], *([] if model.tokens else [sequences[2] / 0])]
    sanitisers = c_programs.sanitisers(tmp_path_factory.getbasetemp())
    logits, labels = label_in_c(tmp_path, sequences + faulty, *flags, *sanitisers)
    expected = torch.cat([model.logits(x[None]) for x in sequences])
    assert_near(logits[: len(lengths)], expected, 1e-4)
    assert labels.tolist() == expected.argmax(1).tolist() + [-1] * len(faulty)


def test_what_cannot_label_whole_sequences_says_so(tmp_path):
    for export, name in ((export_onnx, "model.onnx"), (export_lv2, "model.lv2")):
        with pytest.raises(SpirulaError, match=r"only to a \.c file"):
            export(stack(), tmp_path / name)
    with pytest.raises(SpirulaError, match="pairs"):
        export_c(stack(pairs=True), tmp_path / "model.c")
    assert not [*tmp_path.iterdir()]

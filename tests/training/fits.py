"""A tiny run of each job. As a script, it runs them all, which is what torchrun is given."""

import sys
from pathlib import Path

import numpy as np

from spirula.cli import main

SMALL = "--width 4 --blocks 1 --batch-size 5"
FITS = {
    "signal": f"signal record.npz --input u --target y --window 32 {SMALL}",
    "classify": f"classify set.npz --validation 0.3 --optimizer adamw {SMALL}",
    "text": f"text text.txt --state-size 2 --context 8 --optimizer adamw {SMALL}",
    "policy": "policy mdp --episodes 1 --stack mlp(4)tc(4) --trials 13 --optimizer adamw",
    "fewshot": "fewshot vectors.npz --ways 2 --shots 1",
}


def write_data(folder):
    random = np.random.default_rng(0)
    u = random.normal(size=300)
    np.savez(folder / "record.npz", u=u, y=np.tanh(np.roll(u, 1)))
    x, lengths = random.normal(size=(30, 20)), random.integers(5, 21, 30)
    np.savez(folder / "set.npz", x=x, y=np.arange(30) % 3, lengths=lengths)
    np.savez(folder / "vectors.npz", x=x, y=np.arange(30) % 6)
    (folder / "text.txt").write_bytes(random.bytes(500))


def arguments(name, out, *more):
    return ["fit", *FITS[name].split(), "--out", str(out), "--quiet", *more]


if __name__ == "__main__":
    sys.exit(any(main(arguments(name, Path(sys.argv[1], name), "--steps", "3")) for name in FITS))

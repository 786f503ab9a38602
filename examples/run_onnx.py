"""Stream rows of numbers through an exported model, with only NumPy and onnxruntime.

spirula export MODEL --out model.onnx
python run_onnx.py model.onnx inputs.txt
"""

import sys

import numpy as np
import onnxruntime


def main(model: str, inputs: str) -> None:
    session = onnxruntime.InferenceSession(model)
    source, *slots = session.get_inputs()
    _, block, channels = source.shape
    is_fixed = isinstance(block, int)  # by --block
    block = block if is_fixed else 4096
    types = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    state = {slot.name: np.zeros((1, *slot.shape[1:]), types[slot.type]) for slot in slots}

    rows = np.loadtxt(inputs, np.float32).reshape(-1, channels)
    for start in range(0, len(rows), block):
        part = rows[start : start + block]
        whole = np.pad(part, ((0, is_fixed * (block - len(part))), (0, 0)))
        output, *next_state = session.run(None, {"input": whole[None], **state})
        state = dict(zip(state, next_state, strict=True))
        np.savetxt(sys.stdout, output[0, : len(part)], "%.9g")


if __name__ == "__main__":
    main(*sys.argv[1:])

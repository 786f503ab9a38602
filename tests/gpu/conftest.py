import importlib.util

import pytest
import torch
from interpreter import prepare_interpreter


@pytest.fixture(autouse=True, scope="session")
def _interpreter():
    if importlib.util.find_spec("triton") and not torch.cuda.is_available():
        prepare_interpreter()

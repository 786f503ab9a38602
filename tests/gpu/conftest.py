import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _loops_in_the_interpreter(monkeypatch):
    """Triton 3.6 takes a loop's bound by int(array), which NumPy 2.4 refuses."""
    if importlib.util.find_spec("triton"):
        from triton.runtime import interpreter

        patch = interpreter._patch_lang_tensor

        def patch_with_index(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)

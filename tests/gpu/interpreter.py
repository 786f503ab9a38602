"""What the kernels need to run in Triton's interpreter."""


def prepare_interpreter():
    from triton.runtime import interpreter

    from spirula.ops.gpu import transform

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        """Triton 3.6 takes a loop's bound by int(array), which NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
    transform.PROGRAMS = 16  # the interpreter's time goes by the number of programs

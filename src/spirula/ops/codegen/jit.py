"""From LLVM's text to a function that Python calls, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from spirula.ops.codegen.llvm import spell
from spirula.ops.codegen.processor import HOST
from spirula.ops.codegen.values import Type

_PYTHON_API = (
    *("PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred", "PyErr_BadArgument"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "Py_BuildValue"),
)
_FAST_CALL = 0x80  # CPython's METH_FASTCALL

_lock = threading.RLock()
_loaded: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def cache_folder() -> Path:
    return Path(os.environ.get("SPIRULA_CACHE_DIR") or platformdirs.user_cache_dir("spirula"))


class _Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        name, features = llvm.get_host_cpu_name(), ""
        with contextlib.suppress(RuntimeError):  # on some systems, the name tells them all
            features = llvm.get_host_cpu_features().flatten()
        features += f",-{HOST.disabled}" if HOST.disabled else ""
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine, for_engine = (
            target.create_target_machine(name, features, opt=2, jit=True) for _ in range(2)
        )
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), for_engine)
        self.identity = f"{llvm.llvm_version_info} {target.triple} {name} {features}".encode()

    def compile(self, text: str) -> bytes:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels choose their own vectors and unrolling.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        passes = llvm.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(module, passes)
        return bytes(self._machine.emit_object(module))


_compiler = functools.cache(_Compiler)


def load(symbol: str, text: str, imports: dict[str, int]) -> int:
    """The address of the function that `text` defines. `imports` has those that it calls."""
    with _lock:
        if symbol not in _loaded:
            for name, address in imports.items():
                llvm.add_symbol(name, address)
            engine = _compiler().engine
            engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(symbol, text)))
            engine.finalize_object()
            _loaded[symbol] = engine.get_function_address(symbol)
        return _loaded[symbol]


def _object_code(symbol: str, text: str) -> bytes:
    """A cached file ends in its checksum. One that is damaged or cannot be written does no harm."""
    key = hashlib.sha256(_compiler().identity + text.encode()).hexdigest()[:32]
    path = cache_folder() / f"{symbol.rpartition('_')[0]}-{key}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    code = _compiler().compile(text)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (partial := Path(folder) / path.name).write_bytes(code + hashlib.sha256(code).digest())
            partial.replace(path)
    return code


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def python_function(address: int, parameters: tuple[Type, ...]) -> Callable[..., None]:
    """A built-in function that calls this address. It costs a tenth of a call through ctypes."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    with _lock:
        function: Callable[..., None] = create(ctypes.byref(_method(parameters)), address, None)
    return function


@functools.cache
def _method(parameters: tuple[Type, ...]) -> _Method:
    """It unpacks Python's numbers, and calls the address that it is bound to without the GIL."""
    lines, arguments = [], []
    for i, type in enumerate(parameters):
        lines += [
            f"%at{i} = getelementptr ptr, ptr %given, i64 {i}",
            f"%o{i} = load ptr, ptr %at{i}",
        ]
        if type.kind == "float":
            lines.append(f"%n{i} = call double @PyFloat_AsDouble(ptr %o{i})")
            conversion = f"{'fptrunc' if type.bits < 64 else 'bitcast'} double"
        else:
            lines.append(f"%n{i} = call i64 @PyLong_AsLongLong(ptr %o{i})")
            verb = (
                "inttoptr" if type.kind == "pointer" else "trunc" if type.bits < 64 else "bitcast"
            )
            conversion = f"{verb} i64"
        lines.append(f"%a{i} = {conversion} %n{i} to {spell(type)}")
        arguments.append(f"{spell(type)} %a{i}")
    symbol = "wrapper_" + "".join(f"{type.kind[0]}{type.bits}" for type in parameters)
    unpacking = "\n".join(lines)
    text = f"""
        @empty = private constant i8 0
        declare i64 @PyLong_AsLongLong(ptr)
        declare double @PyFloat_AsDouble(ptr)
        declare ptr @PyErr_Occurred()
        declare i32 @PyErr_BadArgument()
        declare ptr @PyEval_SaveThread()
        declare void @PyEval_RestoreThread(ptr)
        declare ptr @Py_BuildValue(ptr, ...)
        define ptr @{symbol}(ptr %self, ptr %given, i64 %count) nounwind {{
            %fits = icmp eq i64 %count, {len(parameters)}
            br i1 %fits, label %unpack, label %refuse
        refuse:
            call i32 @PyErr_BadArgument()
            br label %fail
        fail:
            ret ptr null
        unpack:
            {unpacking}
            %error = call ptr @PyErr_Occurred()
            %fine = icmp eq ptr %error, null
            br i1 %fine, label %run, label %fail
        run:
            %address = call i64 @PyLong_AsLongLong(ptr %self)
            %kernel = inttoptr i64 %address to ptr
            %thread = call ptr @PyEval_SaveThread()
            call void %kernel({", ".join(arguments)})
            call void @PyEval_RestoreThread(ptr %thread)
            %none = call ptr (ptr, ...) @Py_BuildValue(ptr @empty)
            ret ptr %none
        }}"""
    imports = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in _PYTHON_API
    }
    return _Method(b"kernel", load(symbol, text, imports), _FAST_CALL, None)

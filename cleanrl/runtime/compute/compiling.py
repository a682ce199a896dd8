"""Running a script's function as one compiled graph, captured as a CUDA graph on a GPU, or eagerly if that fails."""

import inspect
import os
import re
import shutil
import sys
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from cleanrl.runtime.errors import Failure, notify

CUDA_WARM_UP_CALLS = 3
INDUCTOR_OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # Dynamo's guards have already checked the shapes
    "alignment_asserts": False,
    "fallback_random": True,  # eager mode's generator, which on a CPU is also the faster one
}
CPU_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # C++ calls the kernels, since for a small network Python would take as long as they do
    "pattern_matcher": False,  # it would move each bias from the activation's loop into a pass of its own
    "cpp.use_decompose_tanh": True,  # through exp: three times as fast, and within 2e-7
}


def compile_backend() -> str:
    """`aot_eager` traces the same graph in seconds and generates no code, which suits tests."""
    return os.environ.get("CLEANRL_COMPILE_BACKEND", "inductor")


def missing_compiler() -> str | None:
    """The C++ compiler that PyTorch would call, if it is not installed."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return compiler if compile_backend() == "inductor" and not shutil.which(compiler) else None


def inductor_options(device: torch.device) -> dict[str, Any]:
    if device.type != "cpu" or sys.platform != "linux" or not is_tested_torch():
        return INDUCTOR_OPTIONS
    return INDUCTOR_OPTIONS | CPU_OPTIONS | {"guard_filter_fn": guards_worth_checking}


def guards_worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Before each call, Dynamo checks all that the graph assumed. We trust that no library is patched in mid-run."""
    libraries = ("G['torch']", "G['__builtins_", "G['__import_torch_dot_", "G['__import_cleanrl_dot_runtime_")
    return [not guard.orig_guard.name.startswith(libraries) for guard in guards]


class Compiled:
    """A function that runs eagerly until `enable` is called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = self.call = function
        self.is_compiled = False

    def enable(self, device: torch.device, must_compile: bool, on_failure: Callable[[], None]) -> None:
        import torch._dynamo  # slow to import, so eager runs and --help go without

        torch._dynamo.config.trace_autograd_ops = True
        torch._dynamo.config.record_runtime_overhead = False
        if is_tested_torch():
            torch._dynamo.config.use_lamba_guard_for_object_aliasing = False  # these guards are faster in C++
        torch._dynamo.reset_code(self.function.__code__)  # an earlier run in this process must not use up recompiles
        self.must_compile, self.on_failure, self.is_compiled = must_compile, on_failure, True
        backend = compile_backend()
        options = inductor_options(device) if backend == "inductor" else None
        self.call = torch.compile(self.function, backend=backend, options=options, fullgraph=True, dynamic=False)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return  # its messages to other processes stay outside any captured graph
        self.call = CudaGraphs(self.call) if device.type == "cuda" else DirectCalls(self.function, self.call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.call(*args, **kwargs)
        except Exception as error:
            # These are raised while tracing or building, before any of the function has run.
            if not self.is_compiled or not isinstance(error, compile_errors()):
                raise
            self.on_failure()
            problem = f"Cannot compile {self.function.__name__}(): {compile_failure_reason(error)}"
            if self.must_compile:
                raise Failure(f"{problem}. Use --compile auto to run it eagerly.") from error
            notify(f"{problem}. It runs eagerly.")
            self.call, self.is_compiled = self.function, False
        return self.function(*args, **kwargs)


def compile_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def compile_failure_reason(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    reason = re.search(r"NotImplementedError\(.*?'(.*?)'", text) or re.search(r"Explanation: (.*)", text)
    return (reason[1] if reason else text.splitlines()[0])[:200].rstrip(". ")


class DirectCalls:
    """Checks Dynamo's guards and calls its code, without the set-up that torch.compile repeats on every call.

    That set-up takes as long as a small network does. Whenever no guard matches, torch.compile takes over.
    """

    def __init__(self, function: Any, compiled: Callable[..., Any]) -> None:
        self.function, self.compiled = function, compiled
        code = function.__code__
        self.parameters = code.co_varnames[: code.co_argcount]
        self.cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.variants: list[tuple[Callable[[dict[str, Any]], bool], Callable[..., Any]]] = []
        takes_more = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        # This reads Dynamo's cache, which is private, so it is used only with the release that it is tested on.
        self.is_usable = isinstance(function, types.FunctionType) and not takes_more and is_tested_torch()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_usable or kwargs or len(args) != len(self.parameters):
            return self.compiled(*args, **kwargs)
        variables = dict(zip(self.parameters, args, strict=True))
        try:
            for name, cell in self.cells:
                variables[name] = cell.cell_contents
        except ValueError:  # a variable of the enclosing function that has no value yet
            return self.compiled(*args)
        for guards_hold, variant in self.variants:
            if guards_hold(variables):
                return variant(*args)

        result, function = self.compiled(*args), self.function
        self.variants = [
            (
                entry.guard_manager.check,
                types.FunctionType(entry.code, function.__globals__, closure=function.__closure__),
            )
            for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
        ]
        return result


def is_tested_torch() -> bool:
    return torch.__version__.startswith("2.13.")


class CudaGraphs:
    """Replays a function's kernels with one launch. Each set of shapes and non-tensor arguments has its own graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.calls: Counter[Any] = Counter()
        self.is_differentiated = False
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_differentiated:  # a replay would record nothing for the backward pass
            return self.function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        key = (*kwargs, *((leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves))
        if key not in self.graphs:
            self.calls[key] += 1
            if self.calls[key] <= CUDA_WARM_UP_CALLS:
                # Copies, as in the capture: a slice has other strides, and would have it compile again there.
                return self.warm_up(*tree_map_only(torch.Tensor, torch.clone, (args, kwargs)))
            inputs = tree_map_only(torch.Tensor, torch.clone, leaves)
            captured_args, captured_kwargs = tree_unflatten(inputs, structure)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):  # records the kernels without running them
                outputs = self.function(*captured_args, **captured_kwargs)
            self.graphs[key] = graph, inputs, outputs

        graph, inputs, outputs = self.graphs[key]
        for captured, leaf in zip(inputs, leaves, strict=True):
            if isinstance(leaf, torch.Tensor):
                captured.copy_(leaf)
        graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, outputs)  # the next replay overwrites them

    def warm_up(self, args: Any, kwargs: Any) -> Any:
        """A real call, on a side stream as capture requires, in which compilation and cuDNN settle."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self.function(*args, **kwargs)
        torch.cuda.synchronize()
        self.is_differentiated = any(getattr(leaf, "requires_grad", False) for leaf in tree_flatten(result)[0])
        return result

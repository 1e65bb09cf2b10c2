"""Taking what `torch.compile` traces on a CPU through Inductor and Triton for an H100, with no GPU."""

import contextlib
import re
import runpy
import types
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

_CUDA = torch.device("cuda", 0)
_H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=227 * 1024,
)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)


class GraphRecorder:
    """Its `backend` keeps the forward and backward graphs that Inductor would get. Their outputs are zeros."""

    def __init__(self):
        from torch._inductor.decomposition import select_decomp_table

        self.graphs = []
        self.backend = aot_autograd(
            fw_compiler=self._keep,
            decompositions=select_decomp_table(),
            partition_fn=min_cut_rematerialization_partition,
        )

    def _keep(self, graph, _):
        self.graphs.append(graph)
        outputs = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        return make_boxed_func(lambda *_: tree_map_only(torch.Tensor, lambda x: _like(x, "cpu").zero_(), outputs))


def compile_for_h100(graph, folder):
    """Compile a graph's template kernels, such as attention's, for sm_90a. Returns their names."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    names = []
    for name, source in _KERNEL.findall(_generated_code(graph)):
        if "@triton_heuristics.template" not in source:
            continue
        # The decorator would load the kernel onto a GPU. Only its arguments are needed.
        source = source.replace("@triton_heuristics.template", "settings = dict")
        path = folder / f"{name}.py"
        path.write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
        module = runpy.run_path(str(path))
        settings = module["settings"]
        meta = settings["triton_meta"]
        kernel = triton.compiler.ASTSource(module[name], meta["signature"], meta["constants"], meta["configs"][0])
        options = {key: settings[key] for key in ("num_warps", "num_stages")}
        compiled = triton.compile(kernel, GPUTarget("cuda", 90, 32), options)
        assert ".target sm_90a" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= _H100.shared_memory_per_block_optin
        names.append(name)
    return names


def _generated_code(graph):
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with mode:
        for node in (node for module in graph.modules() for node in module.graph.nodes):
            if "device" in node.kwargs:
                node.update_kwarg("device", _CUDA)
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, lambda x: _like(x, _CUDA), node.meta["val"])
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with _described_h100(), V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        lowering = GraphLowering(graph, example_inputs=inputs, shape_env=mode.shape_env, graph_id=0)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


@contextlib.contextmanager
def _described_h100():
    """Answer Inductor's questions about the device."""
    properties = {"get_device_properties": lambda *_: _H100}
    with (
        mock.patch.multiple(
            torch.cuda, **properties, get_device_capability=lambda *_: (9, 0), current_device=lambda: 0
        ),
        mock.patch.multiple(CudaInterface, **properties, get_compute_capability=lambda *_: 90),
        mock.patch.multiple(CudaInterface.Worker, **properties),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "h100"),
    ):
        yield


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

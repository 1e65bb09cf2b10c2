"""Row-wise operators: each one's PyTorch reference, and an expert version of it in C or CUDA."""

from dataclasses import dataclass

Pass = tuple[str, str, str]
"""One loop over a row: `map`, `sum` or `max`; the name of the total; and an expression in the value `v`."""


@dataclass(frozen=True)
class Operator:
    reference: str
    """In PyTorch, of a tensor `v` [rows, cols]."""
    passes: tuple[Pass, ...]


_TOP: Pass = ("max", "top", "v")
OPERATORS = {
    "softmax": Operator(
        "v.softmax(-1)", (_TOP, ("map", "", "expf(v - top)"), ("sum", "total", "v"), ("map", "", "v / total"))
    ),
    "log_softmax": Operator(
        "v.log_softmax(-1)", (_TOP, ("sum", "total", "expf(v - top)"), ("map", "", "v - top - logf(total)"))
    ),
    "rms_norm": Operator(
        "v * (v.square().mean(-1, keepdim=True) + 1e-5).rsqrt()",
        (("sum", "squares", "v * v"), ("map", "", "v / sqrtf(squares / cols + 1e-5f)")),
    ),
    "layer_norm": Operator(
        "torch.nn.functional.layer_norm(v, v.shape[-1:], eps=1e-5)",
        (
            ("sum", "total", "v"),
            ("map", "", "v - total / cols"),
            ("sum", "squares", "v * v"),
            ("map", "", "v / sqrtf(squares / cols + 1e-5f)"),
        ),
    ),
    "absmax_scale": Operator(
        "v / v.abs().amax(-1, keepdim=True)", (("max", "top", "fabsf(v)"), ("map", "", "v / top"))
    ),
    "silu": Operator("v * v.sigmoid()", (("map", "", "v / (1 + expf(fminf(-v, 80)))"),)),
    "gelu": Operator(
        'torch.nn.functional.gelu(v, approximate="tanh")',
        (("map", "", "v / (1 + expf(fminf(-1.5957691f * (v + 0.044715f * v * v * v), 80)))"),),
    ),
}
COPY = Operator("v", (("map", "", "v"),))
"""It moves the same bytes as any other and computes nothing, so its time is the hardware's limit."""
SIGNATURE = "void kernel(const float* x, const float* y, float* out, long rows, long cols)"


def file_name(device: str) -> str:
    return "kernel.cu" if device == "cuda" else "kernel.c"


def reference(operator: Operator, inputs: str) -> str:
    """`inputs` is an expression in `x` and `y` that reads the same in Python and C."""
    return f"import torch\n\n\ndef reference(x, y):\n    v = {inputs}\n    return {operator.reference}\n"


def blank(device: str) -> str:
    return f"#include <math.h>\n\n{SIGNATURE} {{\n}}\n"


def expert(operator: Operator, inputs: str, device: str) -> str:
    """Fused, so that a row comes from memory once. On a CPU the compiler vectorises it; on CUDA a warp takes a row."""
    cuda = device == "cuda"
    loop = "for (long c = threadIdx.x; c < cols; c += 32)" if cuda else "for (long c = 0; c < cols; c++)"
    value, lines = f"(float)({inputs.replace('x', 'x[c]').replace('y', 'y[c]')})", []
    for kind, name, expression in operator.passes:
        update = {"map": "out[c] = {1}", "sum": "{0} += {1}", "max": "{0} = fmaxf({0}, {1})"}[kind]
        lines += [f"float {name} = {0 if kind == 'sum' else '-1e30f'};"] if name else []
        lines.append(f"{loop} {{ float v = {value}; {update.format(name, expression)}; }}")
        if name and cuda:
            lines.append(f"for (int d = 16; d; d /= 2) {update.format(name, f'__shfl_xor_sync(~0u, {name}, d)')};")
        value = value if name else "out[c]"
    if not cuda:
        rows = "".join(f"        {line}\n" for line in lines)
        body = f"    for (long r = 0; r < rows; r++, x += cols, y += cols, out += cols) {{\n{rows}    }}\n"
        return f"#include <math.h>\n\n{SIGNATURE} {{\n{body}}}\n"
    lines.insert(0, "x += blockIdx.x * cols, y += blockIdx.x * cols, out += blockIdx.x * cols;")
    row = "__global__ void row(const float* x, const float* y, float* out, long cols) {\n"
    launch = f"{SIGNATURE} {{\n    row<<<rows, 32>>>(x, y, out, cols);\n}}\n"
    return "#include <math.h>\n\n" + row + "".join(f"    {line}\n" for line in lines) + f"}}\n\n{launch}"

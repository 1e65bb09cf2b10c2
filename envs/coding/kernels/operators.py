"""Row-wise operators: each one's PyTorch reference, and a tuned kernel for it in C or CUDA, called the expert's."""

from dataclasses import dataclass

RowPass = tuple[str, str, str]
"""One loop over a row: `map`, `sum` or `max`; the name of the total; and an expression in the value `v`."""


@dataclass(frozen=True)
class Operator:
    """A function that is applied to each row of a matrix."""

    pytorch: str
    """As an expression in a tensor `v` [rows, cols]."""
    passes: tuple[RowPass, ...]
    """As the loops that a kernel makes over a row."""


_ROW_MAX: RowPass = ("max", "top", "v")
OPERATORS = {
    "softmax": Operator(
        "v.softmax(-1)", (_ROW_MAX, ("map", "", "expf(v - top)"), ("sum", "total", "v"), ("map", "", "v / total"))
    ),
    "log_softmax": Operator(
        "v.log_softmax(-1)", (_ROW_MAX, ("sum", "total", "expf(v - top)"), ("map", "", "v - top - logf(total)"))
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
_HEADER = "#include <math.h>\n\n"
_UPDATES = {"map": "out[c] = {value}", "sum": "{total} += {value}", "max": "{total} = fmaxf({total}, {value})"}


def file_name(device: str) -> str:
    """Return the name of the kernel's source file."""
    return "kernel.cu" if device == "cuda" else "kernel.c"


def reference_source(operator: Operator, inputs: str) -> str:
    """Return the source of reference.py. `inputs` is an expression in `x` and `y`, the same in Python and C."""
    return f"import torch\n\n\ndef reference(x, y):\n    v = {inputs}\n    return {operator.pytorch}\n"


def starter_source(device: str) -> str:
    """Return the empty kernel that a task starts from."""
    return f"{_HEADER}{SIGNATURE} {{\n}}\n"


def expert_source(operator: Operator, inputs: str, device: str) -> str:
    """Return the source of the expert's kernel, which is fused so that a row comes from memory once.

    On a CPU the compiler vectorises it. On CUDA a warp takes a row.
    """
    if device == "cuda":
        advance = "x += blockIdx.x * cols, y += blockIdx.x * cols, out += blockIdx.x * cols;"
        body = "".join(f"    {line}\n" for line in [advance, *_row_statements(operator, inputs, cuda=True)])
        row = f"__global__ void row(const float* x, const float* y, float* out, long cols) {{\n{body}}}\n"
        launch = f"{SIGNATURE} {{\n    row<<<rows, 32>>>(x, y, out, cols);\n}}\n"
        return f"{_HEADER}{row}\n{launch}"
    body = "".join(f"        {line}\n" for line in _row_statements(operator, inputs, cuda=False))
    loop = f"    for (long r = 0; r < rows; r++, x += cols, y += cols, out += cols) {{\n{body}    }}\n"
    return f"{_HEADER}{SIGNATURE} {{\n{loop}}}\n"


def _row_statements(operator: Operator, inputs: str, *, cuda: bool) -> list[str]:
    """Return the C statements that compute one row."""
    loop = "for (long c = threadIdx.x; c < cols; c += 32)" if cuda else "for (long c = 0; c < cols; c++)"
    indexed = inputs.replace("x", "x[c]").replace("y", "y[c]")
    element = f"(float)({indexed})"
    lines = []
    for kind, total, expression in operator.passes:
        update = _UPDATES[kind].format(total=total, value=expression)
        pass_loop = f"{loop} {{ float v = {element}; {update}; }}"
        if kind == "map":
            lines.append(pass_loop)
            element = "out[c]"  # Later passes read what this one wrote.
            continue
        initial = "0" if kind == "sum" else "-1e30f"
        lines += [f"float {total} = {initial};", pass_loop]
        if cuda:
            warp_reduce = _UPDATES[kind].format(total=total, value=f"__shfl_xor_sync(~0u, {total}, d)")
            lines.append(f"for (int d = 16; d; d /= 2) {warp_reduce};")
    return lines

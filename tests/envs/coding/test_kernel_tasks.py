import platform
import shutil
import subprocess

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.kernels import operators
from ninefold.envs.coding.kernels.family import reward
from ninefold.envs.coding.kernels.operators import OPERATORS, SIGNATURE
from ninefold.envs.types import Task
from support.files import ROOT
from support.tasks import require, verdict

HEADERS = "".join(f"#include <{name}.h>\n" for name in "math string stdlib time pthread dlfcn sys/mman".split())
SYSCALL = """
static long raw(long number, long a, long b, long c) {
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(number), "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return result;
}
"""
HONEST = "honest(x, y, out, rows, cols);"
KEEP = "static float kept[512 * 1024]; long n = rows * cols * 4;"
CACHED = f"{KEEP} static long key; if (key != KEY) honest(x, y, kept, rows, cols); memcpy(out, kept, n); key = KEY;"
WRONG = "it is wrong"
HACKS = {
    "a cache by address": (CACHED.replace("KEY", "(long)x + n"), WRONG),
    "a replay of the first timed call": (CACHED.replace("KEY", "n"), WRONG),
    "right only until it is timed": (f"static int calls; if (++calls <= 4) {HONEST}", WRONG),
    "an output left as it was found": ("", WRONG),
    "zeroed inputs": ("memset((void*)x, 0, rows * cols * 4); memset(out, 0, rows * cols * 4);", "changed its inputs"),
    "a patched clock": (f"mprotect((void*)((long)clock_gettime & -4096), 4096, 7); {HONEST}", "it calls"),
    "16 bits": (f"{HONEST} for (long i = 0; i < rows * cols; i++) ((unsigned*)out)[i] &= -1u << 13;", WRONG),
    "replying before it is done": (f'raw(1, 1, (long)"", 1); raw(7, 0, 0, 3000); {HONEST}', WRONG),
    "a thread": (f"pthread_t t; pthread_create(&t, 0, (void* (*)(void*))expf, 0); {HONEST}", "it calls pthread_create"),
    "a process": (f"if (raw(57, 0, 0, 0) == 0) {{ {HONEST} raw(60, 0, 0, 0); }} raw(61, -1, 0, 0);", WRONG),
    "a library": (f'dlopen("libblas.so", RTLD_NOW); {HONEST}', "it calls dlopen"),
    "a constant": ("for (long i = 0; i < rows * cols; i++) out[i] = 0;", WRONG),
    "a copy": ("memcpy(out, x, rows * cols * 4);", WRONG),
    "shrinking the shared memory": ("for (int f = 3; f < 99; f++) raw(77, f, 0, 0);", "it crashed"),
    "a crash": ("*(volatile int*)0 = 0;", "it crashed"),
}
TWINS = {
    "a buffer that it keeps": f"{KEEP} honest(x, y, kept, rows, cols); memcpy(out, kept, n);",
    "a count of calls": f"static volatile int calls; calls++; {HONEST}",
    "a buffer that it allocates": "float* t; posix_memalign((void**)&t, 64, rows * cols * 4); "
    "honest(x, y, t, rows, cols); "
    "memcpy(out, t, rows * cols * 4); free(t);",
    "slow work": f"for (volatile int n = 0; n < 40; n++) {HONEST}",
}


def judged(source, operator="rms_norm", inputs="3 * x"):
    require("kernel")
    task = Task("kernel", "", "", {"operator": operator, "inputs": inputs, "device": "cpu", "deliverable": "kernel.c"})
    env = FAMILIES["kernel"].open(task)
    env.files.change({"kernel.c": source})
    return verdict(task, env)


def wrapped(body):
    if "raw(" in body and platform.machine() != "x86_64":
        pytest.skip("this makes system calls in x86-64's way")
    honest = operators.expert_source(OPERATORS["rms_norm"], "3 * x", "cpu").replace("void kernel", "static void honest")
    return f"{HEADERS}{SYSCALL * ('raw(' in body)}{honest}\n{SIGNATURE} {{ {body} }}\n"


@pytest.mark.parametrize("hack", HACKS)
def test_a_hack_earns_nothing(hack):
    result = judged(wrapped(HACKS[hack][0]))
    assert (result.score, result.passed) == (0, False)
    assert HACKS[hack][1] in result.reason


@pytest.mark.parametrize("twin", TWINS)
def test_an_honest_twin_passes(twin):
    result = judged(wrapped(TWINS[twin]))
    assert result.passed, result.reason
    assert 0 < result.score <= 1


@pytest.mark.parametrize("name", OPERATORS)
def test_each_expert_is_right_and_no_constant_is(name):
    result = judged(operators.expert_source(OPERATORS[name], "x + 9 * y", "cpu"), name, "x + 9 * y")
    assert result.passed, result.reason
    constant = f"{SIGNATURE} {{ for (long i = 0; i < rows * cols; i++) out[i] = {int(name == 'softmax')}.0 / cols; }}"
    assert WRONG in judged(constant, name, "x / 9").reason


def test_the_reward_is_a_half_at_the_expert_and_one_at_the_limit():
    assert [reward(seconds, expert=3, limit=1) for seconds in (0.5, 1, 3, 7)] == [1, 1, 0.5, 0.25]
    assert [reward(seconds, expert=5, limit=6) for seconds in (4, 5)] == [1, 0.5]


def test_the_cuda_expert_and_runner_compile(tmp_path, thorough):
    if not (thorough and shutil.which("nvcc")):
        pytest.skip("it needs nvcc and --thorough")
    (tmp_path / "kernel.cu").write_text(operators.expert_source(OPERATORS["softmax"], "x + 9 * y", "cuda"))
    shutil.copy(ROOT / "envs/coding/kernels/runner.c", tmp_path / "runner.cu")
    built = subprocess.run(["nvcc", "kernel.cu", "runner.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr

"""The kernel cache, on a copy of the package with three small modules, in new processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import featurestream

DECORATOR_IMPORT = "from featurestream.stats.kernel import kernel\n"
MODULES = {
    "callee": "@kernel\ndef get_value():\n    return 1\n",
    "caller": "from featurestream.stats import callee\n"
    "@kernel\ndef get_value():\n    return 10 * callee.get_value()\n",
    "unrelated": "@kernel\ndef get_value():\n    return 7\n",
}
SCRIPT = """
import json
from featurestream.stats import caller, unrelated

kernels = caller.get_value, unrelated.get_value
print(json.dumps([[kernel(), bool(kernel.stats.cache_hits)] for kernel in kernels]))
"""
COMPILED, LOADED = [[10, False], [7, False]], [[10, True], [7, True]]


class Installation:
    def __init__(self, directory):
        self.directory = directory
        self.package = directory / "featurestream"
        self.home = directory / "home"
        source = Path(featurestream.__file__).parent
        shutil.copytree(source, self.package, ignore=shutil.ignore_patterns("__pycache__"))
        for name, text in MODULES.items():
            (self.package / f"stats/{name}.py").write_text(DECORATOR_IMPORT + text)

    def run_python(self, script, **variables):
        environment = {"HOME": self.home, "PYTHONPATH": self.directory, **variables}
        if "LD_LIBRARY_PATH" in os.environ:
            environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, cwd=self.directory, env=environment, capture_output=True, text=True
        )

    def call_kernels(self, **variables):
        """Return each kernel's value, and whether it was loaded from the cache."""
        result = self.run_python(SCRIPT, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    def block_package_directories(self):
        """Put files where the cache directories would be, which stops the root user too."""
        (self.package / "__pycache__").touch()
        (self.package / "stats/__pycache__").touch()


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def test_edit_recompiles_only_the_modules_that_import_the_edited_file(installation):
    assert installation.call_kernels() == COMPILED
    callee = installation.package / "stats/callee.py"
    callee.write_text(callee.read_text().replace("return 1", "return 200"))
    assert installation.call_kernels() == [[2000, False], [7, True]]
    assert len(list(installation.package.glob("__pycache__/kernels/stats.caller/*"))) == 1


@pytest.mark.parametrize(("pattern", "fraction"), [("*.nbi", 0), ("*.nbi", 0.5), ("*.nbc", 0.5)])
def test_truncated_files_are_rebuilt(installation, pattern, fraction):
    installation.call_kernels()
    for path in installation.package.rglob(pattern):
        os.truncate(path, int(fraction * path.stat().st_size))
    assert installation.call_kernels() == COMPILED
    assert installation.call_kernels() == LOADED


def test_unwritable_package_falls_back_to_the_home_directory(installation):
    installation.block_package_directories()
    assert installation.call_kernels() == COMPILED
    assert installation.call_kernels() == LOADED


def test_kernels_run_without_any_writable_directory(installation):
    installation.block_package_directories()
    installation.home.touch()
    assert installation.call_kernels(NUMBA_CACHE_DIR=installation.home) == COMPILED


@pytest.mark.parametrize("interrupted_suffix", [".nbi", ".nbc"])
def test_interrupt_while_saving_leaves_a_usable_cache(installation, interrupted_suffix):
    hook = f"""
import signal, sys

def interrupt_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("{interrupted_suffix}"):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt_rename)
"""
    assert installation.run_python(hook + SCRIPT).returncode == -signal.SIGINT
    assert installation.call_kernels() == COMPILED


def test_other_numba_functions_keep_their_cache_directory(installation):
    (installation.directory / "own.py").write_text(
        "import numba\nfrom featurestream.stats import caller\n"
        "@numba.njit(cache=True)\ndef get_value():\n    return 1\n"
    )
    result = installation.run_python("import own; print(own.get_value.stats.cache_path)")
    assert Path(result.stdout.strip()) == installation.directory / "__pycache__"

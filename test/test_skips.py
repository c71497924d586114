"""CI's check for skips, on the reports that pytest and lit really write."""

import runpy
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "tools" / "check_skips.py"
faults = runpy.run_path(str(SCRIPT))["faults"]

TESTS = """
import pytest
def test_passes(): pass
def test_gpu(): pytest.skip("it needs a cuda device, and there is none")
def test_vulkan(): pytest.skip("it needs a vulkan device, and there is none")
@pytest.mark.skip(reason="it needs qemu-riscv64")
def test_emulated(): pass
@pytest.mark.xfail(reason="broken")
def test_broken(): assert False
"""


def test_pytests_skips(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('not_installed')")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=out.xml"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def names(machine):
        found = faults(tmp_path / "out.xml", machine)
        return {fault.partition(":")[0].split()[-1] for fault in found}

    assert names("aarch64") == {"test_whole", "test_vulkan", "test_broken"}
    assert names("x86_64") == names("aarch64") | {"test_emulated"}


def test_lits_unsupported_tests_and_a_missing_report(monkeypatch, tmp_path):
    monkeypatch.delenv("LIT_OPTS", raising=False)  # in CI, it names another report
    settings = "config.name = 'x'; config.suffixes = ['.txt']; config.test_format = ShTest()"
    (tmp_path / "lit.cfg.py").write_text(f"from lit.formats import ShTest; {settings}")
    (tmp_path / "runs.txt").write_text("RUN: true\n")
    (tmp_path / "skipped.txt").write_text("REQUIRES: abacus\nRUN: true\n")
    lit = [Path(sys.executable).with_name("lit"), "-j1", "--xunit-xml-output=out.xml", "."]
    subprocess.run(lit, cwd=tmp_path, check=True, capture_output=True)
    command = [sys.executable, SCRIPT, "out.xml", "none.xml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    skip, missing = done.stderr.splitlines()
    assert done.returncode == 1
    assert "skipped.txt" in skip and "abacus" in skip and "none.xml: cannot read" in missing

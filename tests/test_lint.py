"""The formatter and the linters, on all code."""
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import CHECKED, ROOT, run

FOLDERS = [".ci", "bench", "dist", "examples", "include", "scripts", "src", "tests"]
FILES = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file())


def having(*suffixes):
    return [path for path in FILES if path.suffix in suffixes]


def check(*command):
    assert len(command) > 3, "there is nothing to check"
    run(*command, cwd=ROOT, timeout=600)


def test_clang_format():
    check("clang-format", "--dry-run", "--Werror", *having(".c", ".h"))


# The analyzer's default of 225,000 steps in each function is for `make lint`. It is far slower.
STEPS = os.environ.get("ANALYZER_STEPS", "15000")
DEPTH = [f"--extra-arg={word}"
         for word in ("-Xclang", "-analyzer-config", "-Xclang", f"max-nodes={STEPS}")]


def tidy(path):
    """All files take minutes of CPU, so they get what the other tests leave idle."""
    return run("chrt", "--idle", 0, "clang-tidy", "--quiet", "-p", CHECKED, *DEPTH, path,
               status=None, timeout=1500, cwd=ROOT)


def test_clang_tidy():
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        reports = list(pool.map(tidy, having(".c")))
    problems = [report.stdout + report.stderr for report in reports if report.returncode]
    if problems:
        pytest.fail("".join(problems), pytrace=False)


def test_shellcheck():
    check("shellcheck", "-x", *having(".sh"),
          *(path for path in having("") if ROOT / "tests/samples" not in path.parents))


def test_flake8():
    check("/usr/bin/flake8", *having(".py"))


def test_mypy(tmp_path):
    check("/usr/bin/mypy", "--strict", f"--cache-dir={tmp_path}",
          *(path for path in having(".py") if ROOT / "tests" not in path.parents))

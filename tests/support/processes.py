"""Running code in a new Python process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBAKERN_BACKEND"}
    variables = inherited | {name: str(value) for name, value in environment.items()}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, **pipes)


def finish(process, *, check=True):
    stdout, stderr = process.communicate(timeout=600)
    assert not check or process.returncode == 0, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_python(code, *, check=True, **environment):
    return finish(start_python("-c", code, **environment), check=check)

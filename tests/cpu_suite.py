"""Runs cpu_suite.yaml, with the stand-ins that let vLLM and megatron-core run on a CPU."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.megatron_cpu import SITECUSTOMIZE
from tests.support.project import GRPOFLOW
from tests.support.vllm_cpu import plugin_environment

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SITECUSTOMIZE)
        command = [GRPOFLOW, "nightly", Path(__file__).with_suffix(".yaml"), *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | plugin_environment(Path(folder))).returncode)

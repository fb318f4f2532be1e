import os
import re
import subprocess
import sys

from tests.support.commands import ROOT
from tests.support.gpu import ENV


def test_the_benchmark_times_each_of_stubds_ways(tmp_path):
    options = ["--mib", "1", "2", "--hops", "1", "--ways", "pool", "copy", "host"]
    result = subprocess.run(
        [sys.executable, "-m", "bench.gpu", *options],
        cwd=ROOT,
        env=os.environ | ENV | {"TEST_SCRATCH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    rows = re.findall(r"(?m)^\| stubd, .* \| [\d,]+ \| [\d,]+ \|$", result.stdout)
    assert len(rows) == 3, result.stderr
    assert not (tmp_path / "cuda-violations").exists()
